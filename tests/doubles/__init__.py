"""Strict stand-ins for Graphcore's Poplar SDK, which cannot be installed without an IPU."""
