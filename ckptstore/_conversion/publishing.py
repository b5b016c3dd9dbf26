"""Putting another format's files in place: written aside, synced, then renamed."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import Callable, Iterator

from .._errors import CheckpointError, CheckpointExistsError, from_core
from .._formats.base import Writer
from .._formats.file_sets import make_durably, sync
from .._text import printable


def refuse_to_replace(path: Path, way_out: str = "Pass force=True (--force) to replace it") -> None:
    raise CheckpointExistsError(errno.EEXIST, f"{printable(str(path))} exists. {way_out}")


@contextlib.contextmanager
def _reporting_storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        message = f"cannot write {path}: {error.strerror or error}. What was there is unchanged"
        raise from_core("storage", message, error.errno or errno.EIO) from error


def _sync_all(directory: Path) -> None:
    for path in (*directory.rglob("*"), directory):
        sync(str(path))


def _moves(staged: Path, path: Path, writer: Writer) -> list[tuple[Path, Path]]:
    """In an order that leaves the output unloadable until it is whole."""
    made = staged / path.name
    if made.exists() and path.exists() and made.is_dir() != path.is_dir():
        refuse_to_replace(path, f"This format makes a {'directory' if made.is_dir() else 'file'}")
    source, destination = (made, path) if made.is_dir() and path.is_dir() else (staged, path.parent)
    vital = [entry for entry in writer.existing(made) if entry.parent == source]
    entries = sorted(set(source.iterdir()) - set(vital)) + vital[::-1]
    return [(entry, destination / entry.name) for entry in entries]


def _swap(moves: list[tuple[Path, Path]], old: list[Path]) -> None:
    """The old entries all leave before any new one comes, so that they never load as a mixture."""
    directory = moves[0][1].parent
    shelter = Path(tempfile.mkdtemp(prefix="replaced-", dir=directory))
    done: list[tuple[Path, Path]] = []
    try:
        for group in ([(entry, shelter / entry.name) for entry in old], moves):
            for source, destination in group:
                source.rename(destination)
                done.append((source, destination))
            sync(str(shelter))
            sync(str(directory))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        shelter.rmdir()
        raise
    shutil.rmtree(shelter)


def check_is_free(path: Path, writer: Writer, force: bool) -> None:
    for entry in [] if force else writer.existing(path):
        refuse_to_replace(entry)


def publish(path: Path, writer: Writer, force: bool, write: Callable[[Path], None]) -> None:
    """`write` fills the new directory that it is given. Unrelated files are never touched."""
    with _reporting_storage_errors(path):
        check_is_free(path, writer, force)
        make_durably(str(path.parent))
        beside = path if path.is_dir() else path.parent  # it may be a mount point
        with tempfile.TemporaryDirectory(prefix=".ckptstore-", dir=beside) as name:
            staged = Path(name)
            write(staged)
            _sync_all(staged)
            moves = _moves(staged, path, writer)
            in_the_way = [final for _, final in moves if os.path.lexists(final)]
            old = list(dict.fromkeys([*writer.existing(path), *in_the_way]))
            if old and not force:
                refuse_to_replace(old[0])
            if len(moves) == 1 and old in ([], [moves[0][1]]) and not moves[0][1].is_dir():
                moves[0][0].replace(moves[0][1])
                sync(str(moves[0][1].parent))
            else:
                _swap(moves, old)
