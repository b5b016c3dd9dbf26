"""Timing a call, and the state of memory and caches around it."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import sys
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

import numpy as np

IS_LINUX = sys.platform == "linux"


class Sample(NamedTuple):
    seconds: float
    extra_bytes: int | None  # the peak rise of resident memory, mapped files included


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def _touch_free_memory(size: int) -> None:
    """A virtual machine may hand idle pages to its host, and their next user would pay for that."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


def measure(call: Callable[[], Any], may_allocate: int = 0) -> tuple[Any, Sample]:
    gc.collect()
    if IS_LINUX:
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        if may_allocate:
            _touch_free_memory(may_allocate)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes()
    started = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - started
    return result, Sample(seconds, resident_bytes("VmHWM") - before if IS_LINUX else None)


def evict(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass
