"""The layers in a file that Keras wrote, from its paths and any config of its model."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Iterator, Tuple
from urllib.parse import unquote

from .._frameworks.keras_names import unique
from .base import UNKNOWN, Layer, Spec, Stored
from .keras_layers import Part, describe, family_of, in_order, weight_names

Path = Tuple[str, ...]

_COUNTED = re.compile(r"(.*?)(?:_(\d+))?")
_CELL = re.compile(r"(?:(lstm|gru)_)?cell(?:_\d+)?")
_DIRECTION = re.compile(r"(forward|backward)_.+")
_PROJECTION = re.compile(r"_?(query|key|value|output)_dense|(query|key|value)|attention_(output)")
_POSITION = re.compile(r"layer_with_weights-\d+|_operations|\d+")
_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_NO_WEIGHTS = re.compile(
    r"(^|/)(\w*optimizer(_weights)?/(?!_trainable_variables)|_?metrics/|keras_api/|seeds/"
    r"|save_counter$|torch_generators/)|seed_generator|\.OPTIMIZER_SLOT"
)
_CONVOLUTIONS = ["conv", "conv_transpose"]
# What a layer could be, by the ranks of its weights. Only its partner can settle which it is.
_CANDIDATES = {
    (1,): ["rms_norm"],
    (1, 1): ["layer_norm", "group_norm"],
    (1, 1, 1, 1): ["batch_norm"],
    (2,): ["dense", "embedding"],
    (2, 1): ["dense"],
    **{(rank, *bias): _CONVOLUTIONS for rank in (3, 4, 5) for bias in ((), (1,))},
}
# A weight's name that only one family has.
_TELLTALES = {
    "pointwise_kernel": "separable",
    "depthwise_kernel": "depthwise",
    "embeddings": "embedding",
    "moving_mean": "batch_norm",
    "query_kernel": "attention",
}


@dataclass
class _Group:
    """The tensors of one layer, or of one recurrent cell."""

    owner: Path
    suffix: str  # such as ".l0_reverse"
    cell: str | None  # "lstm", "gru", or "" if the path does not say which
    tensors: dict[str, str] = field(default_factory=dict)  # by name, or by position


def _letters(text: str) -> str:
    return text.replace("_", "").lower()


def _class_and_count(step: str) -> tuple[str, int]:
    match = _COUNTED.fullmatch(step)
    return (_letters(match[1]), int(match[2] or 0)) if match else (step, 0)


def _split(name: str, format_name: str) -> tuple[Path, str] | None:
    """A tensor's path, and its name or position within its layer."""
    *steps, last = name.split("/")
    if steps[-1:] == ["vars"] and last.isdecimal():
        return tuple(steps[:-1]), last
    if steps[-1:] == ["weights"] and format_name != "tf":  # as `save` names them
        *inner, last = unquote(last).split(".")
        return (*steps[:-1], *inner), last
    if format_name not in ("keras", "tf"):
        return None
    return tuple(s for s in steps if s != "model_weights"), last.partition(":")[0].lstrip("_")


def _place(path: Path, role: str) -> tuple[_Group, str]:
    """Takes off the steps that lead to a projection, a cell or a direction within a layer."""
    projection = _PROJECTION.fullmatch(path[-1]) if path else None
    if projection:
        role = {"0": "kernel", "1": "bias"}.get(role, role)
        return _Group(path[:-1], "", None), f"{''.join(projection.groups(''))}_{role}"
    cell = _CELL.fullmatch(path[-1]) if path else None
    if not cell or path[-2:-1] == ("cells",) or path[-2:-1] in [(each,) for each in _LAYER_LISTS]:
        return _Group(path, "", None), role
    direction = _DIRECTION.fullmatch(path[-2]) if len(path) > 1 else None
    if not direction:
        return _Group(path[:-1], "", cell[1] or ""), role
    return _Group(path[:-2], ".l0" + "_reverse" * (direction[1] == "backward"), cell[1] or ""), role


def _groups(specs: dict[str, Spec], format_name: str) -> list[_Group]:
    split = {name: _split(name, format_name) for name in specs if not _NO_WEIGHTS.search(name)}
    groups: dict[tuple[Path, str], _Group] = {}
    for name, found in split.items():
        if found is None:
            continue
        group, role = _place(*found)
        # A dense layer may be called "query" too.
        if group.cell is None and group.owner != found[0]:
            siblings = [n for n, each in split.items() if each and each[0] == found[0]]
            if max(len(specs[each].shape) for each in siblings) != 3:
                group, role = _Group(found[0], "", None), found[1]
        groups.setdefault((group.owner, group.suffix), group).tensors[role] = name
    return list(groups.values())


@dataclass(eq=False)
class _Entry:
    """A layer in the model's config."""

    path: tuple[tuple[str, int], ...]  # by class and count, as a .weights.h5 file places it
    names: Path
    class_name: str
    config: dict[str, Any]
    fed_by: _Entry | None = None


def _first_input(nodes: Any) -> str | None:
    """The name of the layer that comes first in `inbound_nodes`, of Keras 2 or 3."""
    if isinstance(nodes, dict):
        return _first_input(nodes.get("keras_history") or nodes.get("config") or nodes.get("args"))
    if isinstance(nodes, list) and nodes:
        return nodes[0] if isinstance(nodes[0], str) else _first_input(nodes[0])
    return None


def _entries(model: Any, path: Any = (), names: Path = ()) -> Iterator[_Entry]:
    config = model.get("config") if isinstance(model, dict) else None
    listed = config.get("layers") if isinstance(config, dict) else None
    counts: Counter[str] = Counter()
    by_name: dict[str | None, _Entry] = {}
    previous = None
    for layer in listed if isinstance(listed, list) else ():
        if not isinstance(layer, dict) or not isinstance(layer.get("config"), dict):
            continue
        class_name = str(layer.get("class_name")).rpartition(">")[2]
        name, letters = str(layer["config"].get("name")), _letters(class_name)
        entry = _Entry(
            (*path, (letters, counts[letters])), (*names, name), class_name, layer["config"]
        )
        counts[letters] += 1
        is_sequential = model.get("class_name") == "Sequential"
        entry.fed_by = (
            previous if is_sequential else by_name.get(_first_input(layer.get("inbound_nodes")))
        )
        by_name[name] = previous = entry
        yield entry
        yield from _entries(layer, entry.path, entry.names)


def _class_and_config(entry: _Entry, suffix: str) -> tuple[str, dict[str, Any]]:
    """Those of the layer itself, or of the cell that it wraps."""
    class_name, config = entry.class_name, entry.config
    is_backward = suffix.endswith("_reverse")
    inner = config.get("backward_layer") if is_backward else None
    inner = inner or config.get("layer") or config.get("cell")
    while isinstance(inner, dict) and isinstance(inner.get("config"), dict):
        class_name, config = str(inner.get("class_name")), {**config, **inner["config"]}
        inner = inner["config"].get("cell")
    return class_name, {**config, "go_backwards": is_backward} if suffix else config


class _File:
    def __init__(self, specs: dict[str, Spec], metadata: dict[Any, Any]) -> None:
        self._specs = specs
        given = metadata.get("keras_names")
        self._given_names = given if isinstance(given, dict) else {}
        self.entries = list(_entries(metadata.get("keras_config")))
        self._by_path = {entry.path: entry for entry in self.entries}
        self._taken: set[str] = set()

    def entry_of(self, group: _Group) -> _Entry | None:
        if any(role.isdecimal() for role in group.tensors) or group.owner[:1] == ("layers",):
            steps = [step for step in group.owner if step not in _LAYER_LISTS]
            return self._by_path.get(tuple(map(_class_and_count, steps)))
        ends = group.owner[:1] + group.owner[-1:]
        return next((e for e in self.entries if (e.names[0], e.names[-1]) == ends), None)

    def _name(self, group: _Group, entry: _Entry | None) -> tuple[str, bool]:
        steps: list[str] = []
        named = False
        for depth, step in enumerate(group.owner, 1):
            if step in _LAYER_LISTS or (depth == 2 and step == group.owner[0]):
                continue  # Keras 2 repeats the layer's name
            given = self._given_names.get("/".join(group.owner[:depth]))
            if entry is not None and depth == len(group.owner):
                given = entry.names[-1]
            is_listed = depth > 1 and group.owner[depth - 2] in _LAYER_LISTS
            is_chosen = given is not None and not _is_made_up(given, step if is_listed else "")
            steps.append(str(given) if is_chosen else step)
            named = is_chosen or not (
                is_listed or _is_made_up(step, "") or _POSITION.fullmatch(step)
            )
        name = unique(".".join(steps) + group.suffix, self._taken)
        self._taken.add(name)
        return name, named

    def _family(self, group: _Group) -> str | None:
        """Without a config: from a weight's name, or from a name that Keras made of the class."""
        told = next((family for role, family in _TELLTALES.items() if role in group.tensors), None)
        if told or group.cell:
            return told or group.cell
        names = [self._given_names.get("/".join(group.owner), "")]
        if group.suffix:
            inner = self._given_names.get("/".join((*group.owner, "forward_layer")), "")
            names = [inner.partition("_")[2]]
        elif len(group.owner) > 1 and group.owner[-2] in _LAYER_LISTS:
            names = [group.owner[-1]]
        family = family_of(_class_and_count(name)[0] for name in names)
        return family if weight_names(family, {}) else None

    def read(self, group: _Group, entry: _Entry | None) -> Part | Layer | None:
        """A Layer if its kind is unknown, and None if it is none that can be converted."""
        name, named = self._name(group, entry)
        shapes = {role: self._specs[key].shape for role, key in group.tensors.items()}
        config: dict[str, Any] = (
            {"go_backwards": "_reverse" in group.suffix} if group.suffix else {}
        )
        if entry is None:
            family = self._family(group)
        else:
            class_name, config = _class_and_config(entry, group.suffix)
            family = family_of([class_name]) or self._family(group)
        if family is None:
            return _unknown_layer(name, named, group, shapes)
        roles = _roles(family, config, list(group.tensors))
        if roles is None:
            return None
        tensors = {new: group.tensors[old] for old, new in roles.items()}
        return Part(name, family, config, tensors, {n: shapes[o] for o, n in roles.items()}, named)


def _is_made_up(name: str, class_step: str) -> bool:
    letters = _class_and_count(str(name))[0]
    known = (_class_and_count(class_step)[0], "bidirectional", "sequential", "functional", "model")
    return letters in known or family_of([letters]) is not None


def _roles(family: str, config: dict[str, Any], stored: list[str]) -> dict[str, str] | None:
    """Keras's name for each stored role."""
    if family == "attention":
        whole = all(f"{each}_kernel" in stored for each in ("query", "key", "value", "output"))
        return {role: role for role in stored} if whole else None
    names = weight_names(family, config)
    if not all(role.isdecimal() for role in stored):
        renamed = {"depthwise_kernel": "kernel"} if family == "depthwise" else {}
        roles = {
            role: renamed.get(role, role) for role in stored if renamed.get(role, role) in names
        }
    elif sorted(map(int, stored)) == list(range(len(stored))) and len(stored) <= len(names):
        roles = {role: names[int(role)] for role in stored}
    else:
        return None
    # With one weight too few, a norm's first could be either its scale or its offset.
    needed = [name for name in names if name != "bias"]
    is_named_norm = family.endswith("_norm") and not stored[0].isdecimal()
    return roles if is_named_norm or set(needed) <= set(roles.values()) else None


def _unknown_layer(name: str, named: bool, group: _Group, shapes: dict[str, Any]) -> Layer | None:
    roles = list(group.tensors)
    is_numbered = all(role.isdecimal() for role in roles)
    settings: dict[str, Any] = {}
    if group.cell is not None:
        kinds = ["lstm", "gru"]
        if group.suffix:
            settings["reverse"] = "_reverse" in group.suffix
        bias = shapes.get("2", shapes.get("bias"))
        if bias is not None:
            settings["reset_after"] = len(bias) == 2
    elif is_numbered:
        kinds = _CANDIDATES.get(tuple(len(shapes[role]) for role in sorted(roles, key=int)), [])
    elif "kernel" in roles:
        kinds = ["dense"] if len(shapes["kernel"]) == 2 else _CONVOLUTIONS
    else:
        kinds = ["rms_norm"] if roles == ["scale"] else ["layer_norm", "group_norm"]
    kinds = [kind for kind in kinds if len(_roles(kind, {}, roles) or ()) == len(roles)]
    if not kinds:
        return None
    layout = {"positions": {kind: weight_names(kind, {}) for kind in kinds}} if is_numbered else {}
    return Layer(name, UNKNOWN, group.tensors, settings, layout, named, kinds)


def _numbers_in(group: _Group) -> list[int]:
    return [int(number) for step in group.owner for number in re.findall(r"\d+", step)]


def stored_layers(
    specs: dict[str, Spec], metadata: dict[Any, Any], format_name: str
) -> Stored | None:
    groups = _groups(specs, format_name)
    file = _File(specs, metadata)
    entries = {id(group): file.entry_of(group) for group in groups}
    position = {entry: index for index, entry in enumerate(file.entries)}
    if file.entries and all(entries.values()):
        ordered = True
        groups.sort(key=lambda group: position[entries[id(group)] or file.entries[0]])
    elif all(g.owner and _POSITION.fullmatch(g.owner[0]) and g.owner[0][0] in "l_" for g in groups):
        ordered = True
        groups.sort(key=lambda group: (_numbers_in(group), group.suffix))
    elif all(len(group.owner) == 2 and group.owner[0] == "layers" for group in groups):
        # The counts give the order within a class, and so within a kind that has only one.
        groups.sort(key=lambda group: _class_and_count(group.owner[1]))
        ordered = _has_one_class_per_kind(groups)
    else:
        ordered = any(name.endswith(":0") for name in specs)

    parts = {e: Part(".".join(e.names), family_of([e.class_name]), e.config) for e in file.entries}
    found: list[Part | Layer] = []
    for group in groups:
        entry = entries[id(group)]
        read = file.read(group, entry)
        if read is not None:
            found.append(read)
        if isinstance(read, Part) and entry is not None:
            parts[entry] = read
    for entry, part in parts.items():
        part.fed_by = parts[entry.fed_by] if entry.fed_by else None
    weightless = [part for part in parts.values() if not part.tensors]
    described = describe([*(each for each in found if isinstance(each, Part)), *weightless])
    unknown = [each for each in found if isinstance(each, Layer)]
    layers = in_order([*described, *unknown], [each.name for each in (*found, *weightless)])
    if not layers and format_name != "keras":
        return None
    return Stored(layers, ordered, [name for name in specs if _NO_WEIGHTS.search(name)])


def _has_one_class_per_kind(groups: list[_Group]) -> bool:
    classes = {_class_and_count(group.owner[1])[0] for group in groups}
    kinds: list[str | None] = []
    for name in classes:
        family = family_of([name])
        kind = "conv" if family in ("depthwise", "separable") else family
        kinds += ["lstm", "gru"] if name == "bidirectional" else [kind]
    return None not in kinds and len(set(kinds)) == len(kinds)
