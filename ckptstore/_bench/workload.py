"""Random float32 data in the shapes of a transformer and its Adam state."""

from __future__ import annotations

import zlib
from typing import Any, Mapping

import numpy as np

from .._memory import NDArray, Shape, element_count

# At this size, the shapes are those of GPT-2 small.
_GPT2_BYTES = 1.4933e9
_GPT2_WIDTH = 768
_LAYERS = 12


def shapes(size: int) -> dict[str, Shape]:
    scale = (size / _GPT2_BYTES) ** 0.5
    width = max(round(_GPT2_WIDTH * scale / 16), 1) * 16
    model: dict[str, Shape] = {"positions": (round(1024 * scale), width)}
    matrices = {"qkv": (1, 3), "projection": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(_LAYERS):
        for name, (rows, columns) in matrices.items():
            model[f"{layer}_{name}_weight"] = (rows * width, columns * width)
            model[f"{layer}_{name}_bias"] = (columns * width,)
        for name in ("norm1_weight", "norm1_bias", "norm2_weight", "norm2_bias"):
            model[f"{layer}_{name}"] = (width,)
    # The vocabulary makes up the rest of the size.
    left = size // 12 - sum(map(element_count, model.values()))
    model["tokens"] = (max(left // width, 1), width)
    return {f"{slot}_{name}": shape for slot in ("p", "m", "v") for name, shape in model.items()}


def size_of(spec: Mapping[str, Shape]) -> int:
    return 4 * sum(map(element_count, spec.values()))


def make_arrays(spec: Mapping[str, Shape]) -> dict[str, NDArray]:
    generator = np.random.default_rng(0)
    return {name: generator.random(shape, dtype=np.float32) for name, shape in spec.items()}


def checksums(state: Mapping[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(np.asarray(array).data) for name, array in state.items()}
