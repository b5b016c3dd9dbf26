"""Turning whatever goes wrong with a foreign file into an error that names it."""

from __future__ import annotations

import contextlib
import errno
import zipfile
from pathlib import Path
from typing import Iterator

from .._errors import CheckpointError, CorruptCheckpointError, from_core
from .._text import printable, quoted
from .base import Damaged

_HEAD_SIZE = 512


@contextlib.contextmanager
def blaming(path: Path, tensor: str | None = None) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # parsers answer damage with dozens of kinds
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOENT):
            message = f"cannot read {error.filename or path}: {error.strerror}"
            raise from_core("storage", message, error.errno or errno.EIO) from error
        file, cause = path, f"{type(error).__name__}: {error}"
        if isinstance(error, Damaged):
            file, cause = error.file or path, str(error)
        elif isinstance(error, FileNotFoundError) and error.filename:
            file, cause = error.filename, "it is missing"
        way_out = (error if isinstance(error, Damaged) else Damaged).way_out
        subject = "" if tensor is None else f"cannot read tensor {quoted(tensor)}: "
        raise CorruptCheckpointError(
            subject + printable(f"{file} cannot be used: {cause}. {way_out}")
        ) from error


def read_head(path: Path) -> bytes:
    """A file's first bytes. Refuses what is often found in place of a checkpoint."""
    with path.open("rb") as file:
        head = file.read(_HEAD_SIZE)
    if not head:
        raise Damaged("it is empty", path)
    if head.startswith(b"version https://git-lfs"):
        raise Damaged("it is a Git LFS pointer, not the data", path, "Run `git lfs pull`")
    return head


def zip_names(path: Path, head: bytes) -> list[str]:
    """Empty for anything but a zip archive."""
    if not head.startswith(b"PK\x03\x04"):
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        raise Damaged("it is a truncated zip archive: its directory is missing") from None
