"""Moving stored tensors into frameworks' arrays, new or existing."""

from __future__ import annotations

from typing import Any, Hashable, NamedTuple, Sequence, Union

from . import _frameworks
from ._errors import ConversionError, FormatVersionError, Refusal
from ._frameworks.base import Assigned, Direct, Framework, Staged, TensorInfo
from ._memory import DType, block_shape, blocks_of_size, element_count
from ._progress import Progress
from ._reader import BLOCK_SIZE, Reader, size_of
from ._text import printable, quoted
from ._tree.encoding import Symbol
from ._tree.nodes import BYTES_KINDS, TensorNode


class Fill(NamedTuple):
    info: TensorInfo
    destination: Union[Direct, Staged, Assigned]  # noqa: UP007


def fill(reader: Reader, fills: Sequence[Fill], progress: Progress) -> None:
    direct = [(info, into) for info, into in fills if isinstance(into, Direct)]
    for _, into in direct:
        if into.before_writing:
            into.before_writing()
    size = sum(size_of(info) for info, _ in direct)
    reader.read_into([(info, into.data) for info, into in direct], progress.part(size))

    for info, destination in fills:
        if isinstance(destination, Staged):
            _fill_by_blocks(reader, info, destination, progress)
        elif isinstance(destination, Assigned):
            dtypes = [reader.numpy_dtype(info)]
            destination.assign(reader.load([info], dtypes, progress.part(size_of(info)))[0])


def _fill_by_blocks(reader: Reader, info: TensorInfo, into: Staged, progress: Progress) -> None:
    buffer = into.new_buffer(max(min(size_of(info), BLOCK_SIZE), info.item_size))
    for block in blocks_of_size(info.shape, info.item_size, BLOCK_SIZE):
        report = progress.part(element_count(block_shape(block)) * info.item_size)
        into.write(block, reader.read_block(info, block, buffer, report))


def _cannot_load(reader: Reader, what: str, framework: str, cause: Refusal) -> ConversionError:
    return ConversionError(
        printable(f"cannot load {what} from {reader.path} as {framework}: {cause}. ")
        + 'With framework="numpy", everything loads as it is'
    )


def _framework(reader: Reader, name: str) -> Framework:
    if name not in _frameworks.NAMES:
        raise FormatVersionError(
            printable(f"{reader.path} holds arrays of {name}, which this release does not know. ")
            + 'Upgrade ckptstore, or pass framework="numpy"'
        )
    return _frameworks.named(name)


def make_symbol(reader: Reader, symbol: Symbol, framework: str | None) -> Any:
    """Another framework gets the plain value, and so needs no import of this one."""
    if framework not in (None, symbol.framework):
        return symbol.as_plain_value()
    try:
        return _framework(reader, symbol.framework).from_symbol(symbol)
    except Refusal as cause:
        raise _cannot_load(reader, repr(symbol.plain), symbol.framework, cause) from None


class _Order(NamedTuple):
    node: TensorNode
    info: TensorInfo
    framework: Framework
    carrier: DType
    like: Any


class NewArrays:
    """Collects the arrays to make, so that they are read in one pass. Tied ones are made once."""

    def __init__(self, reader: Reader, device: Any = None) -> None:
        self._reader = reader
        self._device = device
        self._orders: dict[Hashable, _Order] = {}
        self._arrays: dict[Hashable, Any] = {}
        self._kinds: dict[tuple[str, str], tuple[Framework, DType]] = {}

    def order(self, node: TensorNode, framework: str | None, like: Any = None) -> Hashable:
        """Returns the key under which the array will be. `like` gives its device."""
        info = self._reader.info_of(node)
        if node.framework in BYTES_KINDS:
            framework, kind = "numpy", node.framework
        else:
            framework = kind = framework or node.framework
        key = (info.row, kind, id(like), repr(node.options) if node.options else None)
        self._orders[key] = _Order(node, info, *self._framework_and_carrier(framework, info), like)
        return key

    def _framework_and_carrier(self, name: str, info: TensorInfo) -> tuple[Framework, DType]:
        found = self._kinds.get((name, info.dtype))
        if found is None:
            framework = _framework(self._reader, name)
            try:
                found = framework, framework.carrier(info.dtype, info.item_size)
            except Refusal as cause:
                raise _cannot_load(self._reader, quoted(info.name), name, cause) from None
            self._kinds[name, info.dtype] = found
        return found

    def size(self) -> int:
        return sum(size_of(order.info) for order in self._orders.values())

    def __getitem__(self, key: Hashable) -> Any:
        return self._arrays[key]

    def make(self, progress: Progress) -> None:
        fills = []
        # Arrays that can be written to share their memory if they are tied; the rest own theirs.
        groups: dict[Hashable, list[Hashable]] = {}
        for key, (node, info, framework, _, like) in self._orders.items():
            array = framework.allocate(info, self._device, like)
            destination = None if array is None else framework.destination(array)
            if destination is not None:
                self._arrays[key] = array
                fills.append(Fill(info, destination))
            else:
                shares = framework.mutable and like is None and node.framework not in BYTES_KINDS
                groups.setdefault(info.row if shares else key, []).append(key)

        firsts = [self._orders[keys[0]] for keys in groups.values()]
        report = progress.part(self.size() - sum(size_of(each.info) for each in fills))
        loaded = self._reader.load([o.info for o in firsts], [o.carrier for o in firsts], report)
        loaded.reverse()
        for keys in groups.values():
            data = loaded.pop()  # lets go of each as soon as a framework has copied it
            for key in keys:
                self._arrays[key] = self._wrap(self._orders[key], data)
        fill(self._reader, fills, progress)

    def _wrap(self, order: _Order, data: Any) -> Any:
        node, info, framework, carrier, like = order
        if node.framework in BYTES_KINDS:
            return BYTES_KINDS[node.framework](data.tobytes())
        if data.dtype != carrier:
            data = data.view(carrier)
        try:
            return framework.wrap(data, info.dtype, node.options, self._device, like)
        except Refusal as cause:
            raise _cannot_load(self._reader, quoted(info.name), framework.name, cause) from None
