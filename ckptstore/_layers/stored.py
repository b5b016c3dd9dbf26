"""Moved."""

from .._transferring.stored import StoredModel, part_of

__all__ = ["StoredModel", "part_of"]
