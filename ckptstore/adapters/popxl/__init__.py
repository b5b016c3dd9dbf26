"""Checkpoints of PopXL sessions, under the names that TaskSession uses.

A session can also be passed straight to `ckptstore.save`, `ckptstore.restore` and a `Store`.
"""

from .._instances import download
from ._loading import load_checkpoint
from ._mixin import CheckpointMixin
from ._saving import save_checkpoint

__all__ = ["CheckpointMixin", "download", "load_checkpoint", "save_checkpoint"]
