"""A stored tree, parsed and checked, before any tensor is read."""

from __future__ import annotations

import json
import struct
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Union

from .._errors import Refusal
from . import containers, values
from .encoding import Symbol, check_depth
from .names import child_names

BYTES_KINDS = {"bytes": bytes, "bytearray": bytearray}


class Value(NamedTuple):
    value: Any


class TensorNode(NamedTuple):
    name: str
    framework: str  # or one of BYTES_KINDS
    options: dict[str, Any] | None = None


class Branch(NamedTuple):
    kind: str
    keys: Sequence[Any] | None
    children: Sequence[Any]  # of Node
    options: dict[str, Any]


Node = Union[Value, Symbol, TensorNode, Branch]
MakeLeaf = Callable[[Union[Symbol, TensorNode]], Any]


class MalformedTree(Exception):
    """The tree matches its checksum, but no release would have written it."""


def _inline_leaf(leaf: Symbol | TensorNode) -> Any:
    if isinstance(leaf, TensorNode):
        raise ValueError("a tensor is out of place")
    return leaf.as_plain_value()


def _parse_inline(stored: Any, depth: int) -> Any:
    return stored if type(stored) is str else build(_parse(stored, depth), _inline_leaf)


def _parse_branch(stored: list[Any], depth: int) -> Node:
    check_depth(depth + 1)
    kind, keys, stored_children, *rest = stored
    if type(stored_children) is not list:
        raise ValueError("a container has no list of children")
    options = {k: _parse_inline(v, depth + 1) for k, v in rest[0].items()} if rest else {}
    children = [_parse(child, depth + 1) for child in stored_children]
    if kind in containers.SEQUENCES | containers.SETS:
        keys = None
    else:
        keys = [_parse_inline(key, depth + 1) for key in keys]
        if len(set(keys)) != len(children) or len(keys) != len(children):
            raise ValueError("a container's keys do not fit its children")
    branch = Branch(kind, keys, children, options)
    if kind in containers.SETS:
        return Value(build(branch, _inline_leaf))
    if options or kind in ("deque", "namedtuple"):
        containers.build(kind, keys, [None] * len(children), options)  # so that later ones succeed
    return branch


def _parse(stored: Any, depth: int) -> Node:
    if type(stored) is list:
        tag = stored[0]
        if tag == "tensor":
            node = TensorNode(*stored[1:])
            if type(node.name) is not str or type(node.framework) is not str:
                raise ValueError("a tensor has no name")
            if node.options is not None and type(node.options) is not dict:
                raise ValueError("a tensor's options are malformed")
            return node
        if tag in containers.KINDS:
            return _parse_branch(stored, depth)
        if tag == "symbol":
            return Symbol(str(stored[1]), str(stored[2]), stored[3])
    return Value(values.decode(stored))


def parse(text: bytes) -> Node:
    return _checked(_parse, text)


def parse_value(text: bytes) -> Any:
    """For a tree that holds no tensors."""
    return _checked(_parse_inline, text)


def _checked(parser: Callable[[Any, int], Any], text: bytes) -> Any:
    try:
        return parser(json.loads(text), 0)
    except (
        *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
        *(RecursionError, struct.error, Refusal),
    ) as error:
        raise MalformedTree(f"{type(error).__name__}: {error}") from error


def build(node: Node, make_leaf: MakeLeaf) -> Any:
    """The Python value of a tree."""
    if isinstance(node, Branch):
        children = [build(child, make_leaf) for child in node.children]
        return containers.build(node.kind, node.keys, children, node.options)
    return node.value if isinstance(node, Value) else make_leaf(node)


def named_children(branch: Branch, name: str) -> Iterator[tuple[str, Node]]:
    return zip(child_names(name, branch.keys, len(branch.children)), branch.children)


def walk(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    """Every node with its name, parents first."""
    pending = [(name, node)]
    while pending:
        name, node = pending.pop()
        yield name, node
        if isinstance(node, Branch):
            pending.extend(reversed(list(named_children(node, name))))


def tensors_in(node: Node) -> list[TensorNode]:
    if not isinstance(node, Branch):
        return [node] if isinstance(node, TensorNode) else []
    found = []
    for child in node.children:
        if isinstance(child, TensorNode):
            found.append(child)
        elif isinstance(child, Branch):
            found += tensors_in(child)
    return found


def prune(node: Node, is_wanted: Callable[[str], bool], name: str = "") -> Node | None:
    """Only the wanted subtrees. In a sequence, None holds the place of what is left out."""
    if is_wanted(name):
        return node
    if not isinstance(node, Branch):
        return None
    kept = [prune(child, is_wanted, child_name) for child_name, child in named_children(node, name)]
    if all(child is None for child in kept):
        return None
    if node.keys is None or node.kind == "namedtuple":
        return node._replace(children=[Value(None) if child is None else child for child in kept])
    pairs = [(key, child) for key, child in zip(node.keys, kept) if child is not None]
    return node._replace(keys=[key for key, _ in pairs], children=[child for _, child in pairs])
