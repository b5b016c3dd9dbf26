"""Moved."""

from .._transferring.report import Report

__all__ = ["Report"]
