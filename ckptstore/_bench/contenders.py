"""Each library, at its best settings. All get the same arrays, and load into their own memory."""

from __future__ import annotations

import importlib.util
import os
import threading
from pathlib import Path
from typing import Any, Callable, ClassVar, Dict

import numpy as np

from .._loading import load
from .._restoring import restore
from .._saving import save, save_async

State = Dict[str, Any]
Wait = Callable[[], object]


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root, root.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Contender:
    """A subclass defines `save` and `load`, `save_async`, or all three."""

    needs: tuple[str, ...] = ()
    environment: ClassVar[dict[str, str]] = {}

    save: Callable[[State, Path], None]
    load: Callable[[Path], State]
    restore: Callable[[Path, State], None]
    save_async: Callable[[State, Path], Wait]

    def save_durably(self, state: State, directory: Path) -> None:
        self.save(state, directory)
        sync_tree(directory)


class Ckptstore(Contender):
    def save(self, state: State, directory: Path) -> None:
        save(directory, state, durable=False, progress=False)

    def save_durably(self, state: State, directory: Path) -> None:
        save(directory, state, progress=False)

    def load(self, directory: Path) -> State:
        return load(directory, progress=False)

    def restore(self, directory: Path, target: State) -> None:
        restore(directory, target, progress=False)

    def save_async(self, state: State, directory: Path) -> Wait:
        return save_async(directory, state).result


class SafetensorsPread(Contender):
    needs: tuple[str, ...] = ("safetensors",)
    environment: ClassVar = {"THP_MEM_ALLOC_ENABLE": "1"}

    def __init__(self) -> None:
        flavour = "torch" if is_installed("torch") else "numpy"
        self._library = importlib.import_module(f"safetensors.{flavour}")

    def save(self, state: State, directory: Path) -> None:
        self._library.save_file(state, directory / "state.safetensors")

    def load(self, directory: Path) -> State:
        return self._library.load_file(directory / "state.safetensors", backend="pread")


class SafetensorsMmap(SafetensorsPread):
    needs = ("safetensors", "torch")

    def load(self, directory: Path) -> State:
        mapped = self._library.load_file(directory / "state.safetensors")
        return {name: tensor.clone() for name, tensor in mapped.items()}


class TorchSave(Contender):
    needs = ("torch",)
    environment: ClassVar = {"THP_MEM_ALLOC_ENABLE": "1"}

    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")

    def save(self, state: State, directory: Path) -> None:
        self._torch.save(state, directory / "state.pt")

    def load(self, directory: Path) -> State:
        return self._torch.load(directory / "state.pt", weights_only=True)


class Dcp(Contender):
    """torch.distributed.checkpoint in one process, with a stager that keeps its buffers."""

    needs = ("torch",)
    environment: ClassVar = {"THP_MEM_ALLOC_ENABLE": "1"}

    def __init__(self) -> None:
        self._dcp = importlib.import_module("torch.distributed.checkpoint")
        staging = importlib.import_module("torch.distributed.checkpoint.staging")
        self._stager = staging.DefaultStager(
            staging.StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=False,
                use_async_staging=False,
                use_non_blocking_copy=False,
            )
        )

    def save_async(self, state: State, directory: Path) -> Wait:
        return self._dcp.async_save(
            state, checkpoint_id=directory, no_dist=True, async_stager=self._stager
        ).result


class Memcpy(Contender):
    """The floor under any stall: two threads, each copying half of the bytes in one piece."""

    def __init__(self) -> None:
        self._halves: list[tuple[Any, Any]] = []

    def save_async(self, state: State, directory: Path) -> Wait:
        if not self._halves:
            half = sum(np.asarray(array).nbytes for array in state.values()) // 2
            self._halves = [(np.ones(half, np.uint8), np.ones(half, np.uint8)) for _ in range(2)]
        threads = [threading.Thread(target=np.copyto, args=pair) for pair in self._halves]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return lambda: None


CONTENDERS: dict[str, type[Contender]] = {
    "ckptstore": Ckptstore,
    "safetensors (mmap)": SafetensorsMmap,
    "safetensors (pread)": SafetensorsPread,
    "torch.save": TorchSave,
    "torch DCP": Dcp,
    "memcpy, 2 threads": Memcpy,
}
