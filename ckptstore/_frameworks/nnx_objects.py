"""Flax NNX modules, optimizers and random streams, which are updated in place."""

from __future__ import annotations

from typing import Any

from flax import nnx

from .base import Stateful

_BASE = getattr(nnx, "Pytree", None) or nnx.Object  # renamed in Flax 0.11


class NnxObject(Stateful):
    def __init__(self, node: Any) -> None:
        self._node = node

    def state(self) -> Any:
        return nnx.to_pure_dict(nnx.state(self._node))

    def load(self, state: Any) -> None:
        variables = nnx.state(self._node)
        nnx.replace_by_pure_dict(variables, state)
        nnx.update(self._node, variables)


def stateful(value: Any) -> Stateful | None:
    return NnxObject(value) if isinstance(value, _BASE) else None
