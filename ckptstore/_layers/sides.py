"""Moved."""

from .._transferring.sides import Side, live_side, refusing

__all__ = ["Side", "live_side", "refusing"]
