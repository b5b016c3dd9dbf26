"""Weights from one framework's layers to another's, through the neutral description in base.py."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from .base import Mapping

# Each module has a MAPPING, and imports without its framework. A live model is offered to it once
# one of the packages has been imported. Keras is first: on that back end, a layer is also a Module.
_MODULES = {
    "keras": ("keras_mapping", ("keras", "tf_keras")),
    "flax": ("flax_mapping", ("flax",)),
    "popxl": ("popxl_mapping", ("popxl.session",)),
    "torch": ("torch_mapping", ("torch",)),
}
FRAMEWORKS = tuple(_MODULES)


def mapping_named(framework: str) -> Mapping:
    return importlib.import_module(f".{_MODULES[framework][0]}", __name__).MAPPING


def mapping_for(value: Any) -> Mapping | None:
    """The mapping that takes this for a live model."""
    for framework, (_, packages) in _MODULES.items():
        if any(map(sys.modules.get, packages)) and mapping_named(framework).is_model(value):
            return mapping_named(framework)
    return None
