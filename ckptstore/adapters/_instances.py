"""Which of poprun's instances this process is."""

from __future__ import annotations

import importlib
import os
from typing import Any


def instance_index() -> int:
    """This process's place among the instances, counted from 0."""
    popdist = _launched_popdist()
    if popdist is not None:
        return int(popdist.getInstanceIndex())
    return _number_in("OMPI_COMM_WORLD_RANK", default=0)


def instance_count() -> int:
    """How many instances there are: 1 without a launcher."""
    popdist = _launched_popdist()
    if popdist is not None:
        return int(popdist.getNumInstances())
    return _number_in("OMPI_COMM_WORLD_SIZE", default=1)


def _launched_popdist() -> Any:
    try:
        popdist = importlib.import_module("popdist")
    except ImportError:
        return None
    # An unrelated package, or a stray directory, can have the same name.
    is_set = getattr(popdist, "isPopdistEnvSet", None)
    return popdist if is_set is not None and is_set() else None


def _number_in(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not text.isdecimal():
        raise ValueError(
            f"{variable} is {text!r}, which is not a count of processes. "
            "Unset it, or start the script with poprun or mpirun."
        )
    return int(text)
