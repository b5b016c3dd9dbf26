"""Gathers writes at any offsets into the equal parts that an upload takes."""

from __future__ import annotations

import errno
from typing import Iterator

PART_SIZE = 16 << 20


class _Part:
    def __init__(self) -> None:
        self.data = bytearray()
        self.gaps: list[tuple[int, int]] = []  # ranges of `data` that no write has covered

    def write(self, start: int, data: memoryview) -> None:
        if start > len(self.data):
            self.gaps.append((len(self.data), start))
            self.pad(start)
        end = start + len(data)
        inside = min(end, len(self.data)) - start
        memoryview(self.data)[start : start + inside] = data[:inside]
        self.data += data[inside:]
        remains = (((low, min(high, start)), (max(low, end), high)) for low, high in self.gaps)
        self.gaps = [(low, high) for pair in remains for low, high in pair if low < high]

    def pad(self, size: int) -> None:
        self.data += bytes(size - len(self.data))


class Parts:
    """Holds each part until all of it is written. The caller runs one call at a time."""

    def __init__(self, part_size: int) -> None:
        self.part_size = part_size
        self.size = 0
        self._open: dict[int, _Part] = {}
        self._taken: set[int] = set()

    def write(self, offset: int, data: memoryview) -> None:
        self.size = max(self.size, offset + len(data))
        done = 0
        while done < len(data):
            number, start = divmod(offset + done, self.part_size)
            if number in self._taken:
                raise OSError(
                    errno.ESPIPE,
                    "this format goes back to bytes that are already uploaded. "
                    "Write a local file, and copy it",
                )
            count = min(len(data) - done, self.part_size - start)
            self._open.setdefault(number, _Part()).write(start, data[done : done + count])
            done += count

    def full(self) -> list[int]:
        """The numbers, from 0, of the parts that are ready to be taken."""
        return sorted(
            number
            for number, part in self._open.items()
            if len(part.data) == self.part_size and not part.gaps
        )

    def take(self, number: int) -> bytearray:
        """What was never written is zeros."""
        part = self._open.pop(number, None) or _Part()
        part.pad(min(self.part_size, self.size - number * self.part_size))
        self._taken.add(number)
        return part.data

    def take_rest(self) -> Iterator[tuple[int, bytearray]]:
        for number in range(-(-self.size // self.part_size)):
            if number not in self._taken:
                yield number, self.take(number)
