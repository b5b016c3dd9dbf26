"""A live Keras model: Keras 3 on any back end, tf-keras or Keras 2.6."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any, Callable, Iterator

import numpy as np

from .._errors import Refusal
from .._frameworks import keras_names, keras_objects, keras_optimizers
from .._frameworks.keras_kinds import (
    ancestry,
    attributes,
    is_a,
    is_keras_3,
    is_optimizer,
    is_variable,
    sync,
)
from .._memory import NDArray
from .._tree.names import child_names
from . import keras_slots
from .base import REGISTERED, Arrays, Layer, Model, OptimizerState, Spec, registered_layer
from .keras_layers import Part, describe, family_of, in_order, weight_names
from .keras_weights import PROJECTIONS

_family_of = functools.lru_cache(maxsize=1024)(family_of)
_RECURRENT = ("lstm", "gru")


def _family(layer: Any) -> str | None:
    return _family_of(ancestry(layer.__class__))


def _to_numpy(value: Any) -> NDArray:
    if is_variable(value):
        return np.asarray(value.numpy())
    if hasattr(value, "detach"):  # NumPy takes neither PyTorch's gradients nor its bfloat16
        return importlib.import_module("keras").ops.convert_to_numpy(value)
    return np.asarray(value)


def _map_nest(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _map_nest(function, each) for key, each in nest.items()}
    if isinstance(nest, (list, tuple)):
        return [_map_nest(function, each) for each in nest]
    return None if nest is None else function(nest)


@contextlib.contextmanager
def _replaced(layer: Any, name: str, value: Any) -> Iterator[None]:
    """Goes round Keras's __setattr__, which tracks what is assigned."""
    held = vars(layer)
    before = {name: held[name]} if name in held else {}
    held[name] = value
    try:
        yield
    finally:
        del held[name]
        held.update(before)


def _fed_by(layer: Any) -> Any:
    """The operation that gives a layer its first input, if the layer is in a graph."""
    nodes = getattr(layer, "_inbound_nodes", None)
    if not nodes:
        return None
    # A Sequential is rebuilt as it grows, and leaves stale nodes behind.
    inputs = nodes[-1].input_tensors
    first = inputs[0] if isinstance(inputs, (list, tuple)) and inputs else inputs
    history = getattr(first, "_keras_history", None)
    return history[0] if history else None


class _Walk(keras_names.Variables):
    """Also keeps each layer, with its path, its parent and whether anyone chose its name."""

    def __init__(self, model: Any) -> None:
        self.visited: list[tuple[str, Any, Any, bool]] = []
        self._parent: Any = None
        super().__init__(model)

    def _collect(self, layer: Any, prefix: str, made_up: tuple[str, ...]) -> None:
        parent = self._parent
        named = not keras_names._automatic_stem(layer) or (
            parent is not None and any(each is layer for each in attributes(parent).values())
        )
        self.visited.append((prefix[:-1], layer, parent, named))
        self._parent = layer
        super()._collect(layer, prefix, made_up)
        self._parent = parent


class KerasModel(Model):
    def __init__(self, model: Any) -> None:
        sync(model)
        self._model = model
        self._walk = _Walk(model)
        self._weights = self._walk.weights
        names = list(self._weights)
        self._key_by_name = dict(zip(names, child_names("weights", names, len(names))))
        self._variables = {self._key_by_name[name]: self._weights[name] for name in names}
        self._keys = {id(variable): key for key, variable in self._variables.items()}
        # By the name of a Layer: the Keras layer whose output is that Layer's.
        self._producers: dict[str, Any] = {}

    def _require_built(self) -> None:
        if not self._model.built and not self._weights:
            raise Refusal("the Keras model is not built. Give it an Input, or call it on a batch")

    def _part(self, name: str, layer: Any, named: bool, config: dict[str, Any]) -> Part:
        family = _family(layer)
        if family == "attention":
            owners = {f"{each}_": config.get(f"{each}_dense") for each in PROJECTIONS}
            wanted = ["kernel", "bias"]
        else:
            owners, wanted = {"": layer}, weight_names(family, {})
        part = Part(name, family, config, named=named)
        for start, owner in owners.items():
            for variable in keras_names._own_variables(owner) if owner is not None else ():
                role = keras_names._given_name(variable)
                role = "kernel" if family == "depthwise" and role == "depthwise_kernel" else role
                if role in wanted:
                    part.tensors[start + role] = self._keys[id(variable)]
                    part.shapes[start + role] = tuple(variable.shape)
        return part

    def _recurrent_parts(self, name: str, layer: Any, named: bool) -> list[Part]:
        """A part for each cell of an RNN or a Bidirectional; none if they are of another kind."""
        if is_a(layer, "Bidirectional"):
            directions = {"": layer.forward_layer, "_reverse": layer.backward_layer}
        else:
            directions = {"": layer}
        found = {}
        for suffix, rnn in directions.items():
            cell: Any = getattr(rnn, "cell", None)
            cells = cell.cells if is_a(cell, "StackedRNNCells") else [cell]
            for level, each in enumerate(cells):
                if _family(each) not in _RECURRENT:
                    return []
                found[level, suffix] = (rnn, each, level == len(cells) - 1)
        parts = []
        for (level, suffix), (rnn, cell, is_last) in sorted(found.items()):
            own_name = name if len(found) == 1 else f"{name}.l{level}{suffix}".lstrip(".")
            config = {**attributes(cell), "go_backwards": rnn.go_backwards}
            parts.append(self._part(own_name, cell, named, config))
            if is_last and rnn.return_sequences:
                self._producers[own_name] = rnn
        return parts

    def _registered(self, name: str, layer: Any) -> Layer | None:
        if not any(each in REGISTERED for each in type(layer).__mro__):
            return None
        inside = keras_names.Variables(layer).weights
        keys = {own: self._keys[id(variable)] for own, variable in inside.items()}
        # A variable that was given no name is known by its attribute.
        held = {own: self._keys.get(id(value)) for own, value in attributes(layer).items()}
        return registered_layer(layer, name, {**{k: v for k, v in held.items() if v}, **keys})

    def layers(self) -> list[Layer]:
        self._require_built()
        parts: dict[int, Part] = {}
        registered: dict[str, Layer] = {}
        closed: set[int] = set()  # the layers whose insides are accounted for
        previous: dict[int, Any] = {}  # by parent, the last of its children so far
        feeders: dict[int, Any] = {}
        for name, layer, parent, named in self._walk.visited:
            if id(parent) in closed:
                closed.add(id(layer))
                continue
            own = self._registered(name, layer)
            cells = (
                self._recurrent_parts(name, layer, named)
                if is_a(layer, "RNN", "Bidirectional") and not own
                else []
            )
            if own is not None:
                own.named = named
                registered[name] = own
                parts[id(layer)] = Part(name, None, {})
            elif cells:
                parts.update((id(each), each) for each in cells[:-1])
                parts[id(layer)] = cells[-1]
            else:
                parts[id(layer)] = self._part(name, layer, named, attributes(layer))
            if own or cells or _family(layer) == "attention":
                closed.add(id(layer))
            if not cells and _family(layer) not in _RECURRENT:
                self._producers[name] = layer
            in_sequence = previous.get(id(parent)) if is_a(parent, "Sequential") else None
            feeders[id(layer)] = _fed_by(layer) or in_sequence
            previous[id(parent)] = layer
        self._connect(parts, feeders)
        listed = list(parts.values())
        return in_order([*describe(listed), *registered.values()], [part.name for part in listed])

    def _connect(self, parts: dict[int, Part], feeders: dict[int, Any]) -> None:
        for identity, feeder in feeders.items():
            # Operations such as `x + y` are in the graph without being layers.
            while id(feeder) not in parts and _family(feeder) == "elementwise":
                feeder = _fed_by(feeder)
            part = parts[identity]
            part.fed_by = parts.get(id(feeder))
            if part.family == "cropping" and part.fed_by and part.fed_by.family == "conv_transpose":
                self._producers.pop(part.fed_by.name, None)  # its own output is yet to be cropped

    def specs(self) -> dict[str, Spec]:
        self._require_built()
        return {
            key: Spec(tuple(variable.shape), keras_objects._numpy_dtype(variable))
            for key, variable in self._variables.items()
        }

    def read(self) -> Arrays:
        return {key: _to_numpy(variable) for key, variable in self._variables.items()}

    def assign(self, values: Arrays) -> None:
        for key, value in values.items():
            # JAX and PyTorch would otherwise keep sharing memory with the source.
            self._variables[key].assign(np.array(value, order="C"))

    def run(self, inputs: tuple[Any, ...]) -> tuple[Any, Arrays]:
        outputs: Arrays = {}
        names = {layer.name for layer in self.layers() if layer.tensors}

        def keep(name: str, layer: Any, value: Any) -> None:
            if name in outputs:
                return
            first = value[0] if isinstance(value, (list, tuple)) else value
            # Within a compiled function there are no values yet.
            with contextlib.suppress(TypeError, NotImplementedError):
                array = _to_numpy(first)
                time_axis = 0 if getattr(layer, "time_major", False) else 1
                is_reversed = getattr(layer, "go_backwards", False)
                outputs[name] = np.flip(array, time_axis) if is_reversed else array

        def watch(name: str, layer: Any) -> Any:
            call, activation = layer.call, vars(layer).get("activation")

            @functools.wraps(call)
            def watched_call(*arguments: Any, **options: Any) -> Any:
                output = call(*arguments, **options)
                keep(name, layer, output)
                return output

            def watched_activation(value: Any) -> Any:
                keep(name, layer, value)
                return activation(value)

            # Elsewhere an activation is a step of its own, so the output is taken before it.
            if callable(activation) and not is_a(layer, "RNN"):
                return _replaced(layer, "activation", watched_activation)
            return _replaced(layer, "call", watched_call)

        with contextlib.ExitStack() as stack:
            for name, layer in self._producers.items():
                if name in names:
                    stack.enter_context(watch(name, layer))
            for _, layer, _, _ in self._walk.visited:
                if is_a(layer, "RNN") and layer.stateful:
                    for state in layer.states:
                        stack.callback(state.assign, np.array(_to_numpy(state)))
            is_graph = is_a(self._model, "Functional", "Sequential")
            arguments = [list(inputs)] if is_graph and len(inputs) > 1 else inputs
            output = self._model(*arguments, training=False)
        return _map_nest(_to_numpy, output), outputs

    def file_state(self, format_name: str, values: Arrays) -> tuple[Any, dict[str, Any]]:
        if format_name == "keras":
            return self._weights_file(values)
        weights = {name: values[key] for name, key in self._key_by_name.items()}
        if format_name != "ckptstore":
            return {"weights": weights}, {}
        parts = keras_objects.Layer(self._model).state()
        return {
            name: weights if name == "weights" else _plain(each) for name, each in parts.items()
        }, {}

    def _weights_file(self, values: Arrays) -> tuple[Any, dict[str, Any]]:
        """Lets Keras itself lay the file out, since the rules differ between its releases."""
        package = "keras" if is_keras_3(type(self._model)) else "tf_keras"
        try:
            saving = importlib.import_module(f"{package}.src.saving.saving_lib")
        except ImportError:
            raise Refusal(
                "this Keras has no .weights.h5 files. Use transfer, then the model's save_weights"
            ) from None
        state: dict[str, Any] = {}
        names: dict[str, str] = {}

        def make(_: Any, path: str, metadata: Any = None) -> dict[str, Any]:
            group = state
            for step in [*filter(None, path.split("/")), "vars"]:
                group = group.setdefault(step, {})
            if metadata:
                names[path] = metadata["name"]
            return group

        def save_new_values(variables: list[Any], group: dict[str, Any]) -> None:
            group.update((str(i), values[self._keys[id(each)]]) for i, each in enumerate(variables))

        members = {"make": make, "__init__": lambda _: None, "__bool__": lambda _: True}
        store = type("Layout", (saving.H5IOStore,), members)()
        with contextlib.ExitStack() as stack:
            for _, layer, _, _ in self._walk.visited:
                own = list(keras_names._own_variables(layer))
                if own:
                    saver = functools.partial(save_new_values, own)
                    stack.enter_context(_replaced(layer, "save_own_variables", saver))
            saving._save_state(self._model, store, None, "", set())
        return _map_nest(_to_numpy, state), {"keras_names": names}

    def _slot_owner(self, optimizer: Any) -> tuple[Any, str]:
        inner = keras_slots.unwrapped(optimizer)
        kind = keras_slots.kind_of(inner)
        if kind is None:
            raise Refusal(
                f"the state of {type(inner).__name__} cannot be converted: for a Keras model, "
                "only that of Keras's Adam, AdamW and SGD can"
            )
        return inner, kind

    def read_optimizer(self, optimizer: Any) -> OptimizerState:
        inner, kind = self._slot_owner(optimizer)
        if keras_optimizers.is_built(inner):
            held = keras_optimizers.variables_of(inner, self._weights)
            variables = {name: _to_numpy(each) for name, each in held.items()}
        else:
            trained = {id(each) for each in self._model.trainable_variables}
            variables = {
                f"{slot}.{name}": np.zeros(tuple(each.shape), keras_objects._numpy_dtype(each))
                for slot in keras_slots.slots_to_come(inner, kind)
                for name, each in self._weights.items()
                if id(each) in trained
            }
            variables["iterations"] = _to_numpy(inner.iterations)
        settings = keras_slots.settings_of(inner, kind)
        return keras_slots.neutral_state(kind, settings, variables, self._key_by_name)

    def assign_optimizer(self, optimizer: Any, state: OptimizerState) -> None:
        inner, kind = self._slot_owner(optimizer)
        if not keras_optimizers.is_built(optimizer):
            keras_optimizers.build(optimizer, self._model.trainable_variables)
        variables = keras_optimizers.variables_of(inner, self._weights)
        if state.step is not None:
            variables["iterations"].assign(state.step)
        # Read after the step is set, which a schedule depends on.
        settings = keras_slots.settings_of(inner, kind)
        factor = -settings["learning_rate"] if kind == "sgd" else 1
        for name, variable in variables.items():
            slot, weight = keras_slots.slot_of(kind, name)
            value = state.slots.get(slot or "", {}).get(self._key_by_name.get(weight, ""))
            if value is not None:
                variable.assign(np.array(value * factor, value.dtype, order="C"))

    def record(self, saved: dict[str, Any]) -> Any:
        optimizers = {name: each for name, each in saved.items() if is_optimizer(each)}
        for name in [name for name, each in saved.items() if each is self._model]:
            held = {
                key: each for key, each in attributes(self._model).items() if is_optimizer(each)
            }
            optimizers.update(zip(child_names(name, list(held), len(held)), held.values()))
        described = {n: keras_slots.description(o, self._weights) for n, o in optimizers.items()}
        return {name: each for name, each in described.items() if each} or None


def _plain(value: Any) -> Any:
    """What a save would store for a part of a model, in NumPy."""
    stateful = keras_objects.stateful(value)
    if stateful is not None:
        return _plain(stateful.state())
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    return _to_numpy(value) if hasattr(value, "shape") else value
