"""Moved."""

from .._transferring.sides import is_path
from .._transferring.transfers import plan_with, transfer

__all__ = ["is_path", "plan_with", "transfer"]
