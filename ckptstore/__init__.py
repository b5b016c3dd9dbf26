"""Fast, durable and verified checkpoints for NumPy, PyTorch, JAX and TensorFlow."""

from ._conversion.converting import convert
from ._errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    ConversionError,
    CorruptCheckpointError,
    FormatVersionError,
    MismatchError,
    RankError,
    StorageError,
    UnsupportedStateError,
)
from ._frameworks.random_objects import RandomState
from ._layers.registering import register_layer
from ._loading import load
from ._opening import open
from ._restoring import restore
from ._runs.preemption import Preemption
from ._runs.store import Store
from ._saving import release_arena, save, save_async
from ._transferring.transfers import transfer
from ._tree.wrappers import PerRank, Sharded
from ._verifying import verify

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "ConversionError",
    "CorruptCheckpointError",
    "FormatVersionError",
    "MismatchError",
    "PerRank",
    "Preemption",
    "RandomState",
    "RankError",
    "Sharded",
    "StorageError",
    "Store",
    "UnsupportedStateError",
    "convert",
    "load",
    "open",
    "register_layer",
    "release_arena",
    "restore",
    "save",
    "save_async",
    "transfer",
    "verify",
]

# Tracebacks and pickles then name the public path, which outlives any move of a private module.
for _name in __all__:
    globals()[_name].__module__ = __name__
