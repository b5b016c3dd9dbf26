"""How arrays are handed to the native core."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple, Sequence, Tuple, Union

import numpy as np

if TYPE_CHECKING:
    NDArray = np.ndarray[Any, Any]
    DType = np.dtype[Any]
else:
    NDArray = np.ndarray
    DType = np.dtype

Shape = Tuple[int, ...]
Block = Tuple[slice, ...]
Fetch = Callable[[int, memoryview], None]


class Memory(NamedTuple):
    """Strided memory that `owner` keeps alive. The core reads the fields by position."""

    address: int
    shape: Sequence[int]
    element_strides: Sequence[int]
    owner: Any
    # Fills a buffer with packed bytes from an offset on. The address then only identifies the data.
    fetch: Fetch | None = None


HostData = Union[NDArray, Memory]


def element_count(shape: Sequence[int]) -> int:
    count = 1
    for length in shape:
        count *= length
    return count


def block_shape(block: Block) -> Shape:
    return tuple(axis.stop - axis.start for axis in block)


def blocks_of_range(shape: Sequence[int], first: int, end: int) -> Iterator[Block]:
    """The few rectangular blocks that hold elements `first` to `end` of a shape, in C order."""
    if not shape:
        yield from [()] * (end - first)
        return
    row_size = element_count(shape[1:])
    while first < end:
        row, within = divmod(first, row_size)
        rows = 0 if within else (end - first) // row_size
        if rows:
            yield (slice(row, row + rows), *(slice(0, length) for length in shape[1:]))
            first += rows * row_size
        else:
            count = min(end - first, row_size - within)
            for rest in blocks_of_range(shape[1:], within, within + count):
                yield (slice(row, row + 1), *rest)
            first += count


def blocks_of_size(shape: Sequence[int], item_size: int, size: int) -> Iterator[Block]:
    """Blocks of at most `size` bytes, or one element, that cover a shape."""
    total = element_count(shape)
    step = max(size // max(item_size, 1), 1)
    for first in range(0, total, step):
        yield from blocks_of_range(shape, first, min(first + step, total))


def packed_bytes(array: NDArray) -> NDArray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def fetch_by_blocks(
    shape: Sequence[int], item_size: int, copy_block: Callable[[Block], NDArray]
) -> Fetch:
    """A Fetch that never has more than the requested bytes copied at a time."""

    def fetch(first_byte: int, buffer: memoryview) -> None:
        unfilled = np.frombuffer(buffer, np.uint8)
        first, skipped = divmod(first_byte, item_size)
        end = -(-(first_byte + len(unfilled)) // item_size)
        for block in blocks_of_range(shape, first, end):
            part = packed_bytes(copy_block(block))[skipped : skipped + len(unfilled)]
            unfilled[: len(part)] = part
            unfilled, skipped = unfilled[len(part) :], 0

    return fetch


def as_array(data: HostData, dtype: DType) -> NDArray:
    """The same memory, as an array of a dtype with its item size."""
    if not isinstance(data, Memory):
        return data.view(dtype)
    interface = {
        "version": 3,
        "data": (data.address, False),
        "typestr": dtype.str,
        "shape": tuple(data.shape),
        "strides": tuple(stride * dtype.itemsize for stride in data.element_strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=data.owner))
