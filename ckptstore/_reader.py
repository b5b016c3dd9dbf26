"""An open checkpoint, in the terms of the Python layers: checked entries, trees and arrays."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from . import _core, _dtypes
from ._arguments import PathLike, resolve_path, thread_count
from ._errors import CorruptCheckpointError
from ._frameworks.base import TensorInfo
from ._memory import Block, DType, HostData, NDArray, block_shape, blocks_of_size, element_count
from ._progress import Report
from ._text import printable, quoted
from ._tree import nodes

# How much of a tensor is held at a time where it need not be held whole.
BLOCK_SIZE = 16 << 20


def size_of(info: TensorInfo) -> int:
    return element_count(info.shape) * info.item_size


class Reader:
    def __init__(self, path: PathLike, threads: int | None = None) -> None:
        self.path = resolve_path(path)
        self._threads = thread_count(threads)
        self._open: _core.Checkpoint | None = _core.Checkpoint(os.fsencode(self.path))
        self.manifest = self._open.manifest()
        self._infos: dict[str, TensorInfo] | None = None

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._open = None

    @property
    def _core(self) -> _core.Checkpoint:
        if self._open is None:
            raise ValueError(f"the checkpoint at {printable(self.path)} has been closed")
        return self._open

    def __len__(self) -> int:
        return self._core.rows()

    def _damaged_index(self, cause: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            printable(f"{self._core.index_path()} is damaged: {cause}. ")
            + "Use a backup or an earlier checkpoint"
        )

    def infos(self) -> dict[str, TensorInfo]:
        if self._infos is None:
            self._infos = {entry[0]: TensorInfo._make(entry) for entry in self._core.entries()}
        return self._infos

    def find(self, name: str) -> TensorInfo | None:
        """Without reading through the table."""
        entry = self._core.find(name.encode("utf-8", "surrogatepass"))
        return None if entry is None else TensorInfo._make(entry)

    def info_of(self, node: nodes.TensorNode) -> TensorInfo:
        info = self.infos().get(node.name)
        if info is None:
            raise self._damaged_index(f"its table lacks {quoted(node.name)}")
        self.numpy_dtype(info)
        return info

    def numpy_dtype(self, info: TensorInfo) -> DType:
        try:
            return _dtypes.to_numpy(info.dtype, info.item_size)
        except ValueError as error:
            raise self._damaged_index(f"tensor {quoted(info.name)}: {error}") from None

    def tree(self) -> nodes.Node:
        return self._parse("tree", nodes.parse)

    def metadata(self) -> Any:
        return self._parse("metadata", nodes.parse_value)

    def _parse(self, section: str, parse: Callable[[bytes], Any]) -> Any:
        try:
            return parse(self._core.section(section))
        except nodes.MalformedTree as error:
            raise self._damaged_index(f"its {section} is malformed ({error})") from None

    def load(
        self, infos: Sequence[TensorInfo], dtypes: Sequence[DType], report: Report | None = None
    ) -> list[NDArray]:
        """Whole tensors, in new memory."""
        return self._core.load([info.row for info in infos], dtypes, self._threads, report)

    def read_into(
        self, targets: Iterable[tuple[TensorInfo, HostData | None]], report: Report | None = None
    ) -> None:
        """Whole tensors, into memory of their shape. With None for that, they are only verified."""
        items = tuple((info.row, None, data) for info, data in targets)
        self._core.read(items, self._threads, report)

    def read_block(
        self,
        info: TensorInfo,
        block: Block,
        buffer: NDArray | None = None,
        report: Report | None = None,
    ) -> NDArray:
        """A part of a tensor, in new memory or at the start of `buffer`."""
        array: NDArray = np.ndarray(block_shape(block), self.numpy_dtype(info), buffer)
        start = [axis.start for axis in block]
        self._core.read(((info.row, start, array),), self._threads, report)
        return array

    def blocks(self, info: TensorInfo) -> Iterator[NDArray]:
        for block in blocks_of_size(info.shape, info.item_size, BLOCK_SIZE):
            yield self.read_block(info, block)

    def find_damage(self, report: Report | None) -> list[tuple[str, str | None, str]]:
        return self._core.verify(self._threads, report)
