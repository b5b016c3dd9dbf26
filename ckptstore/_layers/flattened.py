"""A dense layer after a Flatten sees channels first in some frameworks, and last in others."""

from __future__ import annotations

from .._errors import Refusal
from .._memory import NDArray
from . import kinds
from .base import Layer
from .sides import Side, label


def _convolution_before(side: Side, dense: Layer) -> Layer | None:
    """The last layer before it, norms apart, if that is a convolution."""
    before = None
    for layer in side.layers:
        if layer is dense:
            break
        if layer.kind not in kinds.NORMS:
            before = layer
    return before if side.ordered and before and before.kind in kinds.CONVOLUTIONS else None


def _is_channels_first(side: Side, dense: Layer) -> bool:
    order = dense.settings.get("flattened_order")
    return order == "channels_first" if order else side.mapping.channels_first


def _output_channels(side: Side, convolution: Layer) -> int:
    shape = side.neutral_blanks(convolution)["weight"].shape
    groups = convolution.settings.get("groups", 1)
    return shape[0] if convolution.kind == "conv" else shape[1] * groups


def _channels(ends: tuple[tuple[Side, Layer], ...], width: int) -> int:
    """How many channels were flattened into the layer's input; 0 if none were."""
    stated = {layer.settings.get("flattened_channels") for _, layer in ends} - {None}
    counts = sorted(each for each in stated if each)
    how_to_say = f"settings={{{label(ends[0][1].name)}: {{'flattened_channels': N}}}}"
    if len(counts) > 1 or any(width % each for each in counts):
        raise Refusal(
            f"its {width} inputs are said to be a flattened map of "
            f"{' and of '.join(map(str, counts))} channels. Give the right number with {how_to_say}"
        )
    if stated:
        return counts[0] if counts else 0
    for side, layer in ends:
        convolution = _convolution_before(side, layer)
        count = _output_channels(side, convolution) if convolution else 0
        if convolution and 1 < count < width and width % count == 0:
            raise Refusal(
                f"it follows the convolution {label(convolution.name)}, and neither side shows "
                "whether its input is that feature map flattened, which the two frameworks order "
                f"differently. Pass check= with live models, or {how_to_say}, or the same in a "
                f"mapping file: N is {count} if it is, and 0 if not"
            )
    return 0


def reordered(weight: NDArray, source: tuple[Side, Layer], target: tuple[Side, Layer]) -> NDArray:
    """The neutral weight with its columns in the target's order; the same object if they are."""
    is_first = _is_channels_first(*source)
    if is_first == _is_channels_first(*target):
        return weight
    rows, width = weight.shape
    channels = _channels((source, target), width)
    if channels in (0, 1, width):
        return weight
    split = (rows, channels, -1) if is_first else (rows, -1, channels)
    return weight.reshape(split).swapaxes(1, 2).reshape(rows, width)
