"""Replaces a set of files with fixed names, in a directory that may hold other files too.

The new set is written whole into _PARTIAL, and the commit is renaming that to _NEXT. Its files are
then moved into place one by one, and its record last. Until then `locate` finds each file wherever
it is, and the next `replace` finishes the job. Only files in a record are ever replaced or removed.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
from typing import IO, Callable, Iterable, Mapping

from .._errors import CheckpointExistsError, CorruptCheckpointError
from .._text import printable

_RECORD = ".ckptstore-files.json"
_PARTIAL = ".ckptstore-partial"
_NEXT = ".ckptstore-next"

Write = Callable[[IO[bytes]], object]


def sync(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_durably(directory: str) -> None:
    if not os.path.isdir(directory):
        parent = os.path.dirname(directory)
        make_durably(parent)
        os.mkdir(directory)
        sync(parent)


def _parents(directory: str, names: Iterable[str]) -> list[str]:
    """The deepest first."""
    return sorted({os.path.dirname(os.path.join(directory, n)) for n in names}, reverse=True)


def _recorded(directory: str) -> list[str]:
    path = os.path.join(directory, _RECORD)
    try:
        with open(path, "rb") as file:
            names = json.load(file)
        if isinstance(names, list) and not any({"", ".."} & set(n.split("/")) for n in names):
            return names
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, AttributeError):
        pass
    raise CorruptCheckpointError(f"{printable(path)} is damaged. Use another directory")


def _unlink(directory: str, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(directory, name))


def _finish(directory: str) -> None:
    staged = os.path.join(directory, _NEXT)
    names = _recorded(staged)
    if names:
        obsolete = set(_recorded(directory)) - set(names)
        for parent in _parents(directory, names):
            make_durably(parent)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # moved before an interruption
                os.replace(os.path.join(staged, name), os.path.join(directory, name))
        _unlink(directory, obsolete)
        for parent in _parents(directory, [*names, _RECORD]):
            sync(parent)
        os.replace(os.path.join(staged, _RECORD), os.path.join(directory, _RECORD))
        sync(directory)
    for leftover in (staged, os.path.join(directory, _PARTIAL)):
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(leftover)


def locate(directory: str) -> dict[str, str]:
    """Where the files of an interrupted replacement are; empty if there is none."""
    staged = os.path.join(directory, _NEXT)
    return {
        name: os.path.join(
            staged if os.path.exists(os.path.join(staged, name)) else directory, name
        )
        for name in _recorded(staged)
    }


def replace(directory: str, files: Mapping[str, Write], displaced: Iterable[str]) -> None:
    """`displaced` are files there that a reader would take for part of the new set."""
    make_durably(directory)
    ours = {*_recorded(directory), *locate(directory)}
    for name in (*displaced, *files):
        if name not in ours and os.path.lexists(os.path.join(directory, name)):
            raise CheckpointExistsError(
                errno.EEXIST,
                f"{printable(os.path.join(directory, name))} is in the way, and ckptstore did not "
                "write it. Save to another directory, or move it away",
            )
    _finish(directory)

    partial = os.path.join(directory, _PARTIAL)
    record = json.dumps(list(files)).encode("ascii")
    everything: dict[str, Write] = {**files, _RECORD: lambda file: file.write(record)}
    try:
        for parent in _parents(partial, everything):
            os.makedirs(parent, exist_ok=True)
        for name, write in everything.items():
            with open(os.path.join(partial, name), "xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        for parent in _parents(partial, everything):
            sync(parent)
        os.rename(partial, os.path.join(directory, _NEXT))
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    sync(directory)
    _finish(directory)


def remove(directory: str) -> None:
    """Removes the set, and the directories that this leaves empty."""
    _finish(directory)
    names = [*_recorded(directory), _RECORD]
    _unlink(directory, names)
    for parent in _parents(directory, names):
        with contextlib.suppress(OSError):
            os.rmdir(parent)
