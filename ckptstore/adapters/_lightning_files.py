"""Checkpoints that appear under their names whole, and vanish whole.

Lightning takes whatever exists under a checkpoint's name for a checkpoint.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import time
import uuid
import warnings
from typing import Any, Iterator

from .. import _location
from .._arguments import PathLike, resolve_path
from .._errors import CheckpointError, from_core
from .._saving import save
from .._text import printable

# These hold no part of the checkpoint's name, since Lightning also searches names by substring.
_SAVING = ".ckptstore-saving-"
_REMOVING = ".ckptstore-removing-"
_ABANDONED_AFTER_SECONDS = 3600


def locate(path: PathLike) -> str:
    """Absolute, but a link at the very end stays a link: what it points to is another's."""
    resolve_path(path)  # refuses URLs
    parent, name = os.path.split(os.path.abspath(os.path.expanduser(os.fsdecode(path))))
    return os.path.join(os.path.realpath(parent), name)


@contextlib.contextmanager
def _as_storage_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, CheckpointError):
            raise
        raise from_core("storage", f"cannot {action} {path}: {error}", error.errno or 0) from error


def _sync_directory(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no such call
            raise
    finally:
        os.close(descriptor)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _discard(directory: str) -> str:
    """Returns where files that are not ours, if any, now are."""
    parent = os.path.dirname(directory)
    hidden = os.path.join(parent, _REMOVING + uuid.uuid4().hex)
    os.rename(directory, hidden)
    _sync_directory(parent)
    _location.locate(hidden).remove_checkpoint()
    return hidden


def _remove_leftovers(parent: str) -> None:
    """Best effort: failing to tidy must not fail a save."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            path = os.path.join(parent, name)
            with contextlib.suppress(OSError):
                if name.startswith(_REMOVING):
                    _location.locate(path).remove_checkpoint()
                elif name.startswith(_SAVING) and _is_abandoned(path):
                    _discard(path)


def _is_abandoned(directory: str) -> bool:
    """Another trainer may share the parent. A wrong guess fails its save, and damages nothing."""
    paths = [directory, *(os.path.join(directory, name) for name in os.listdir(directory))]
    return time.time() - max(map(os.path.getmtime, paths)) > _ABANDONED_AFTER_SECONDS


def write(path: str, state: Any) -> None:
    parent, name = os.path.split(path)
    _remove_leftovers(parent)
    stem, extension = os.path.splitext(path)
    # A directory cannot be renamed over a file. Under this name, ckpt_path="last" still finds it.
    replaced = f"{stem}.ckptstore-replaced{extension}"
    with _as_storage_errors("save", path):
        if _is_directory(path):
            save(path, state, progress=False)
        else:
            # The same for each attempt, so that a save clears what a killed one left.
            digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
            hidden = os.path.join(parent, _SAVING + digest)
            save(hidden, state, progress=False)
            if os.path.lexists(path):
                os.rename(path, replaced)
            os.rename(hidden, path)
            _sync_directory(parent)
        if os.path.lexists(replaced):
            os.remove(replaced)


def hand_over_last_links(old: str, new: str) -> None:
    """Lightning removes a checkpoint before it moves last.ckpt on; a kill between would lose it."""
    parent = os.path.dirname(old)
    with _as_storage_errors("update the links in", parent):
        for name in os.listdir(parent):
            link = os.path.join(parent, name)
            if name.startswith("last") and os.path.islink(link) and os.path.realpath(link) == old:
                hidden = os.path.join(parent, f".ckptstore-link-{uuid.uuid4().hex}")
                os.symlink(os.path.relpath(new, parent), hidden)
                os.rename(hidden, link)


def remove(path: str) -> None:
    with _as_storage_errors("remove", path):
        if not _is_directory(path):
            os.remove(path)  # a link, or a file from torch.save
        elif _location.locate(path).survey()[0] != "empty":
            hidden = _discard(path)
            if os.path.exists(hidden):
                warnings.warn(
                    printable(f"{path} also held files that ckptstore did not write. ")
                    + printable(f"They are now in {hidden}"),
                    stacklevel=2,
                )
