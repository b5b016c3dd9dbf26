"""Positioned reads, which threads can share."""

from __future__ import annotations

import io
import os
import struct
import zipfile
from typing import IO, Any

import numpy as np

from .._memory import NDArray
from .base import Damaged

_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of a member's name and extra field


class FileRange(io.RawIOBase):
    """A part of an open file, as a file of its own."""

    def __init__(self, file: IO[bytes], start: int = 0, size: int | None = None) -> None:
        available = os.fstat(file.fileno()).st_size - start
        if start < 0 or not 0 <= (size or 0) <= available:
            raise Damaged("it is truncated")
        self._file, self._start, self._position = file, start, 0
        self.size = available if size is None else size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.read_at(self._position, max(min(len(buffer), self.size - self._position), 0))
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)

    def read_at(self, offset: int, size: int) -> NDArray:
        if size and (offset < 0 or offset + size > self.size):
            raise Damaged("it is truncated")
        data = np.empty(size, np.uint8)
        done = 0
        while done < size:
            count = os.preadv(self._file.fileno(), [data[done:].data], self._start + offset + done)
            if count == 0:
                raise Damaged("it is truncated")
            done += count
        return data


def start_of_member(archive: FileRange, member: zipfile.ZipInfo) -> int:
    """Where a zip member's data begins, which zipfile does not tell."""
    header = archive.read_at(member.header_offset, _ZIP_HEADER.size)
    return member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header.data))
