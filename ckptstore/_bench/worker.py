"""One round of one contender: python -m ckptstore._bench.worker NAME SIZE DIRECTORY."""

from __future__ import annotations

import functools
import json
import shutil
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from . import workload
from .contenders import CONTENDERS, Contender, State, is_installed
from .measuring import IS_LINUX, Sample, evict, measure, warm


def _emptied(directory: Path) -> Path:
    shutil.rmtree(directory)
    directory.mkdir()
    return directory


def _measure_files(
    contender: Contender, state: State, directory: Path, size: int
) -> Iterator[tuple[str, Sample]]:
    expected = workload.checksums(state)

    def checked_load(name: str, call: Callable[[], Any], allocates: int) -> tuple[str, Sample]:
        loaded, sample = measure(call, allocates)
        if workload.checksums(state if loaded is None else loaded) != expected:
            raise SystemExit(f"the {name} gave other data than was saved")
        return name, sample

    for name, save in (("save", contender.save), ("durable_save", contender.save_durably)):
        yield name, measure(functools.partial(save, state, _emptied(directory)), size)[1]
    load = functools.partial(contender.load, directory)
    if IS_LINUX:
        evict(directory)
        yield checked_load("cold_load", load, 2 * size)
    warm(directory)
    yield checked_load("warm_load", load, size)
    if hasattr(contender, "restore"):
        for array in state.values():
            np.asarray(array).fill(0)
        yield checked_load("restore", functools.partial(contender.restore, directory, state), 0)


def _measure_stall(contender: Contender, state: State, directory: Path) -> Sample:
    """Of the second save, when buffers can be reused."""
    for _ in range(2):
        wait, sample = measure(functools.partial(contender.save_async, state, _emptied(directory)))
        wait()
    return sample


def main(name: str, size: int, directory: Path) -> None:
    contender = CONTENDERS[name]()
    state: State = workload.make_arrays(workload.shapes(size))
    if is_installed("torch"):
        import torch

        state = {key: torch.from_numpy(array) for key, array in state.items()}
    samples: dict[str, Sample] = {}
    if hasattr(contender, "save"):
        samples.update(_measure_files(contender, state, directory, size))
    if hasattr(contender, "save_async"):
        samples["stall"] = _measure_stall(contender, state, directory)
    print(json.dumps(samples))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
