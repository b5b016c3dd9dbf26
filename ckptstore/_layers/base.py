"""The neutral description of a layer, and what each framework's mapping provides.

The public calls that rest on it:

    transfer(source, model, *, mapping=None, settings=None, optimizers=None, check=None,
             strict=True, dry_run=False) -> Report
    convert(src, dst, *, to=None, like=None, mapping=None, ...)   # like: a live model, or its file
    register_layer(cls, kind, weights, *, transpose=None, settings=None)

source      A live model, or the path of a checkpoint or a foreign file.
model       A live model. For Linen, on either side: `(module, variables, example_inputs)`, or
            `(module, variables)` if `check` supplies the inputs.
mapping     {source layer: target layer, or None to leave it out}, or the path of a mapping file.
            "NAME:query", ":key", ":value", ":qkv" and ":output" are an attention layer's
            projections, as dense layers. Other layers pair by name (ignoring case, and taking
            `.`, `/` and `_` alike), and those left by their order within each kind.
settings    {source layer: {setting: value}}, for what neither model tells.
optimizers  (the source's, the target's). For optax, its state; for a file, its name in the file.
check       An array, or a tuple of positional arguments, for the source. If the first layer is a
            convolution, the channel axis is moved for the target as needed. Otherwise pass
            {"source": inputs, "target": inputs}.
strict      If false, layers without a partner are reported and not refused.

A Report prints as a table, and has:
    .pairs            each with .source, .target (names), .kind, .paired_by ("name", "order" or
                      "mapping"), .exact (whether the bits are only rearranged), .actions (a list
                      of phrases) and .differences
    .differences      of all pairs and the optimizer: .layer (the target's), .setting, .source and
                      .target (the neutral values), .fix (such as "epsilon=1e-05")
    .missing .unused  names of the target's and the source's layers that have no partner
    .notes            sentences
    .check            None, or .ok, .layer (the first target layer whose outputs part, "" for the
                      model's own output, None if ok) and .error. A failed check does not raise.
    .variables .optimizer_state    the new values, for Linen and optax, which are immutable
A refusal is a ConversionError, raised before anything is assigned.

Kinds, their neutral weights and their settings. A role in brackets may be absent; the engine fills
in zeros (ones for a scale), and refuses to drop values that matter. Leave out a setting that is not
known: only those that both sides state are compared. Values are JSON's: lists, never tuples.

dense           weight (out, in), [bias (out,)]
                flattened_channels: C if its input is known to be a flattened convolutional feature
                    map of C channels, 0 if it is known not to be
                flattened_order: "channels_first" or "channels_last", if not the framework's usual.
                    The engine reorders the columns; a mapping only transposes.
conv            weight (out, in/groups, *kernel), [bias (out,)]. Depthwise is groups = in, with
                output channel c*multiplier + m coming from input channel c.
                groups, strides, dilation (a value per axis), channels_first (bool)
                padding: "same" (TensorFlow's: the odd element goes after), "causal", or
                    [[before, after], ...], which is zeros for "valid"
                padding_mode: "zeros", "reflect", "replicate" or "circular"
conv_transpose  weight (in, out/groups, *kernel), unflipped as in PyTorch, [bias (out,)]
                groups, strides, dilation, channels_first
                cropping: [[before, after], ...], cut from the full output of (n-1)*stride +
                    dilation*(kernel-1) + 1 elements; negative adds. PyTorch's is
                    [padding, padding - output_padding].
embedding       weight (rows, width)
                row_multiple: if the framework rounds the rows up to a multiple of this
batch_norm      [scale], [bias], [mean], [variance], each (C,)
                epsilon, momentum (the weight of the old value, as in Keras and Flax)
layer_norm      [scale], [bias], in the shape of the normalised axes; epsilon
group_norm      [scale], [bias], each (C,); epsilon, groups
rms_norm        [scale]; epsilon
lstm            input_weight (4H, in), recurrent_weight (4H, H), [input_bias], [recurrent_bias]
                (4H,); gates i, f, g, o
gru             likewise with 3H; gates r, z, n
                Both are one direction of one level, so a stacked or bidirectional layer is several
                Layers: level by level, forward first, named NAME.l0, NAME.l0_reverse, NAME.l1 and
                so on. A lone one is just NAME. Give both biases or neither: see `merge_biases`.
                reverse (bool), activation ("tanh"), recurrent_activation ("sigmoid"); for gru,
                reset_after (PyTorch's is true)
attention       query_weight, key_weight, value_weight (heads*d, in), output_weight (out, heads*d),
                [query_bias], [key_bias], [value_bias] (heads*d,), [output_bias] (out,)
                heads
activation      No weights. Only GELU is listed, where it can be seen: its two forms are easily
                confused. function: "gelu" or "gelu_tanh". These are compared, and never paired.
tensor          value. The engine makes one for each tensor that no layer claims.

A difference in groups, heads, reverse or reset_after is refused; any other is reported.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, NamedTuple, Sequence

import numpy as np

from .._errors import Refusal
from .._memory import DType, NDArray, Shape

Arrays = Dict[str, NDArray]

# The kind of a layer in a file whose names do not tell it. Its partner's kind is then tried.
UNKNOWN = "unknown"


class Spec(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass
class Layer:
    """Everything in it is JSON, since it is recorded in checkpoints."""

    name: str  # a dotted path that is unique in the model
    kind: str
    # The key of each tensor, by whatever role the mapping likes, such as "kernel". A key is the
    # name that `save` gives the tensor, counted from the model: "fc.weight" for PyTorch,
    # "weights/fc.kernel" for Keras, "fc/kernel" for NNX, "params/fc/kernel" for Linen. In a bare
    # file it is the name there. Tied layers have the same key.
    tensors: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)  # the neutral ones, above
    layout: dict[str, Any] = field(default_factory=dict)  # the mapping's own, such as the class
    # False if the framework made the name up ("dense_1", "Dense_0"), so that it means nothing.
    named: bool = True
    # For UNKNOWN: the kinds that it could be. Each must work with these `tensors` and `layout`.
    candidates: list[str] = field(default_factory=list)


@dataclass
class OptimizerState:
    """In PyTorch's terms: Keras's SGD momentum is to be divided by minus the learning rate."""

    kind: str  # "adam" (AdamW too) or "sgd"
    step: int | None  # None if it keeps no count
    # By slot, then by the weight's key, in the weight's own layout. Adam has "first", "second" and
    # with AMSGrad "max_second"; SGD has "momentum", or nothing. Frozen weights are left out.
    slots: dict[str, Arrays]
    # Those known of: learning_rate, beta1, beta2, epsilon, weight_decay, momentum, nesterov.
    # They are compared and reported, never assigned.
    settings: dict[str, Any] = field(default_factory=dict)


class Stored(NamedTuple):
    """The layers that a mapping finds in a file that has no record of them."""

    layers: list[Layer]
    ordered: bool  # whether their order is the model's, and not, say, alphabetical
    ignored: Sequence[str] = ()  # tensors that are no weights: counters, seeds, optimizer state


class Model(ABC):
    """A live model. Only `assign` and `assign_optimizer` may change it. Methods raise Refusal."""

    ordered = True  # whether `layers` knows their order

    @abstractmethod
    def layers(self) -> list[Layer]:
        """In the order of definition. Every save calls this, so it is cheap and reads no weight."""

    @abstractmethod
    def specs(self) -> dict[str, Spec]:
        """Every weight and running statistic by key, claimed by a layer or not. No counters."""

    @abstractmethod
    def read(self) -> Arrays:
        """The values for `specs`. They may be views, and are never written to."""

    @abstractmethod
    def assign(self, values: Arrays) -> Any:
        """Takes some of the keys, exactly as `specs` has them. Returns Linen's new variables.

        `run` must afterwards use the new values.
        """

    @abstractmethod
    def run(self, inputs: tuple[Any, ...]) -> tuple[Any, Arrays]:
        """Runs in inference mode on NumPy inputs, and leaves the model as it was.

        Returns its output (an array, or lists, tuples and dicts of them), and by Layer.name the
        output of each layer's first call, in the order of running, all in NumPy and in the model's
        own axis order. Leave out a layer whose output cannot be had or would not be comparable:
        the recurrent ones give their sequence of outputs, or nothing.
        """

    @abstractmethod
    def file_state(self, format_name: str, values: Arrays) -> tuple[Any, dict[str, Any]]:
        """The state and metadata to write, so that this model's ordinary loader takes the file.

        `values` has every key. `format_name` is as given to `to=`; for "ckptstore", the state is
        what `restore` takes into this model. Leaves are NumPy arrays.
        """

    def widened(self) -> dict[str, str]:
        """The true dtype of each weight that `specs` gives as float32 because NumPy lacks it."""
        return {}

    def weight_keys(self) -> list[str]:
        """Those of `specs`. Every save calls this too."""
        return list(self.specs())

    def read_optimizer(self, optimizer: Any) -> OptimizerState:
        """One that has taken no step gives zeros for the slots that it will have, and stays as is.

        This is also called on the target's, to learn its kind, its slots and its settings.
        """
        raise Refusal("this framework's optimizers cannot be converted")

    def assign_optimizer(self, optimizer: Any, state: OptimizerState) -> Any:
        """`state` is what `read_optimizer` gave, with new values. Returns optax's new state."""
        raise Refusal("this framework's optimizers cannot be converted")

    def record(self, saved: dict[str, Any]) -> Any:
        """JSON that `stored_optimizer` will need. `saved` has a save's stateful objects by name."""
        return None


class Mapping(ABC):
    """One framework. Only `is_model` and `open` may need it; the rest is NumPy alone."""

    name: str  # "torch", "keras", "flax" or "popxl"
    channels_first: bool  # its usual order of axes

    @abstractmethod
    def is_model(self, value: Any) -> bool: ...

    @abstractmethod
    def open(self, value: Any, inputs: tuple[Any, ...] | None) -> Model:
        """`inputs` are NumPy arguments for the model, if the user gave `check`."""

    @abstractmethod
    def to_neutral(self, layer: Layer, own: Arrays, moments: bool) -> Arrays:
        """From arrays by the roles in `layer.tensors`, to arrays by neutral role.

        `moments` says that they are an optimizer's slots and not the weights. This is also called
        with zeros, to learn a target's neutral roles and shapes.
        """

    @abstractmethod
    def from_neutral(self, layer: Layer, neutral: Arrays, moments: bool) -> Arrays:
        """The inverse, given just the roles and shapes that `to_neutral` gives for this layer.

        The engine reshapes nothing, but `layer.layout["shapes"]` has the shape of each own role
        during both calls. Raises Refusal if the layer cannot compute the same function.
        """

    @abstractmethod
    def stored_layers(
        self, specs: dict[str, Spec], metadata: dict[Any, Any], format_name: str
    ) -> Stored | None:
        """The layers in a file with no record, by its tensors' names. None if they are not ours.

        `specs` is in the file's order, by full name as `open` lists them, so there may be a prefix.
        """

    def stored_optimizer(
        self, name: str, state: Any, layers: list[Layer], record: Any
    ) -> OptimizerState:
        """From `state`, which is what a file holds under `name`, loaded as NumPy.

        `record` is from Model.record, or None for a bare file. Keys are as in `layers`.
        """
        raise Refusal("this framework's optimizer state can be taken only from a live optimizer")

    def spell(self, layer: Layer, setting: str, value: Any) -> str:
        """What to write in this framework to give the layer that neutral value."""
        return f"{setting}={value!r}"


def merge_biases(first: NDArray, second: NDArray, moments: bool) -> NDArray:
    """One bias for two that are always added. Both have the same gradient, and so its moments."""
    return first if moments else first + second


def spare_bias(merged: NDArray, moments: bool) -> NDArray:
    """The recurrent bias, where `merged` is given as the input bias."""
    return merged if moments else np.zeros_like(merged)


class Registration(NamedTuple):
    """A user's own class of layer."""

    kind: str
    weights: dict[str, str]  # by neutral role, the tensor's name within the layer
    transpose: dict[str, list[int]]  # by neutral role, the axes that give the neutral layout
    settings: Callable[[Any], dict[str, Any]] | None


REGISTERED: dict[type, Registration] = {}


def registered_layer(value: Any, name: str, keys: dict[str, str]) -> Layer | None:
    """The Layer for an object of a registered class. A mapping asks this first, of every object.

    `keys` has the key of each tensor in the object, by its dotted name within it, such as "gain".
    The engine converts such a layer itself, and the mapping should not look inside it for others.
    """
    found = next((REGISTERED[each] for each in type(value).__mro__ if each in REGISTERED), None)
    if found is None:
        return None
    tensors = {role: keys[own] for role, own in found.weights.items() if own in keys}
    if not tensors:
        raise Refusal(
            f"{type(value).__name__} is registered with the weights "
            f"{list(found.weights.values())}, but {name!r} has {list(keys)}"
        )
    settings = dict(found.settings(value)) if found.settings else {}
    return Layer(name, found.kind, tensors, settings, {"registered": found.transpose})
