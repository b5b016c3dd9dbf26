"""Describes a model's layers in neutral terms. Each framework has a dialect, which translates."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .base import Dialect

# Each module has a DIALECT, and imports without its framework. A live model is offered to it once
# one of the packages has been imported. Keras is first: on that back end, a layer is also a Module.
_MODULES = {
    "keras": ("keras_dialect", ("keras", "tf_keras")),
    "flax": ("flax_dialect", ("flax",)),
    "popxl": ("popxl_dialect", ("popxl.session",)),
    "torch": ("torch_dialect", ("torch",)),
}
FRAMEWORKS = tuple(_MODULES)


def dialect_named(framework: str) -> Dialect:
    return importlib.import_module(f".{_MODULES[framework][0]}", __name__).DIALECT


def dialect_for(value: Any) -> Dialect | None:
    """The dialect that takes this for a live model."""
    for framework, (_, packages) in _MODULES.items():
        if any(map(sys.modules.get, packages)) and dialect_named(framework).is_model(value):
            return dialect_named(framework)
    return None
