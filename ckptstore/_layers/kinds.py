"""The roles of each kind of layer, as base.py describes them."""

from __future__ import annotations

TENSOR = "tensor"
ACTIVATION = "activation"
CONVOLUTIONS = ("conv", "conv_transpose")
NORMS = ("batch_norm", "layer_norm", "group_norm", "rms_norm")
RECURRENT = ("lstm", "gru")
PROJECTIONS = ("query", "key", "value", "output")
# The parts of an attention layer that can be paired alone, and the projections in each.
PARTS = {**{each: (each,) for each in PROJECTIONS}, "qkv": PROJECTIONS[:3]}

ROLES = {
    **dict.fromkeys(("dense", *CONVOLUTIONS), ("weight", "bias")),
    "embedding": ("weight",),
    "batch_norm": ("scale", "bias", "mean", "variance"),
    **dict.fromkeys(("layer_norm", "group_norm", "rms_norm"), ("scale", "bias")),
    **dict.fromkeys(
        RECURRENT, ("input_weight", "recurrent_weight", "input_bias", "recurrent_bias")
    ),
    "attention": tuple(f"{each}_{role}" for each in PROJECTIONS for role in ("weight", "bias")),
    TENSOR: ("value",),
}

# With another value of these, the same weights cannot compute the same function.
STRUCTURAL_SETTINGS = ("groups", "heads", "reverse", "reset_after")
SETTINGS = (
    *STRUCTURAL_SETTINGS,
    *("strides", "dilation", "padding", "padding_mode", "cropping", "epsilon", "momentum"),
    *("activation", "recurrent_activation"),
)
# These say how to read the weights and outputs, and are not compared.
LAYOUT_SETTINGS = ("flattened_channels", "flattened_order", "channels_first", "row_multiple")


def value_if_absent(role: str) -> float | None:
    """What a layer without this role computes as if it had. None if there is no such value."""
    return 1.0 if role == "scale" else 0.0 if role.endswith("bias") else None
