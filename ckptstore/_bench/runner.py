"""Runs the rounds, in shuffled order, and gathers their medians."""

from __future__ import annotations

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from typing import Any

from rich.console import Console
from rich.progress import Progress

from .._text import size_text
from . import workload
from .contenders import CONTENDERS, is_installed
from .measuring import Sample


class BenchmarkError(Exception):
    pass


def _run_worker(name: str, size: int, directory: str) -> dict[str, Sample]:
    with tempfile.TemporaryDirectory(prefix="ckptstore-bench-", dir=directory) as scratch:
        done = subprocess.run(
            [sys.executable, "-m", f"{__package__}.worker", name, str(size), scratch],
            env={**os.environ, **CONTENDERS[name].environment},
            cwd=os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
            capture_output=True,
            text=True,
        )
    if done.returncode != 0:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise BenchmarkError(last_words or f"it ended with status {done.returncode}")
    samples = json.loads(done.stdout.splitlines()[-1])
    return {operation: Sample(*sample) for operation, sample in samples.items()}


def _summary(samples: list[Sample]) -> dict[str, Any]:
    seconds = [sample.seconds for sample in samples]
    extra = [sample.extra_bytes for sample in samples if sample.extra_bytes is not None]
    return {
        "seconds": statistics.median(seconds),
        "fastest": min(seconds),
        "slowest": max(seconds),
        "extra_bytes": max(extra, default=None),
    }


def run_benchmark(directory: str, size: int, rounds: int) -> dict[str, Any]:
    spec = workload.shapes(size)
    needed, free = int(1.1 * workload.size_of(spec)), shutil.disk_usage(directory).free
    if free < needed:
        raise BenchmarkError(
            f"{directory} has {size_text(free)} free, and the benchmark needs "
            f"{size_text(needed)}. Pass a smaller --size"
        )
    names = [name for name, each in CONTENDERS.items() if all(map(is_installed, each.needs))]
    order = [name for _ in range(rounds) for name in random.sample(names, len(names))]
    runs: dict[str, list[dict[str, Sample]]] = {name: [] for name in names}
    failures: dict[str, str] = {}
    # Redrawn only between runs, so as to take no time from them.
    console = Console(stderr=True)
    hidden = not sys.stderr.isatty()
    with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as bar:
        task = bar.add_task("", total=len(order))
        for done, name in enumerate(order):
            bar.update(task, description=name, completed=done, refresh=True)
            try:
                if name not in failures:
                    runs[name].append(_run_worker(name, size, directory))
            except BenchmarkError as error:
                if name == "ckptstore":
                    raise
                failures[name] = str(error)
    return {
        "path": directory,
        "bytes": workload.size_of(spec),
        "tensors": len(spec),
        "framework": "torch" if is_installed("torch") else "numpy",
        "rounds": rounds,
        "results": {
            name: {operation: _summary([run[operation] for run in made]) for operation in made[0]}
            for name, made in runs.items()
            if name not in failures
        },
        "failures": failures,
    }
