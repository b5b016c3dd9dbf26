"""The arrays and strings of an Orbax tree, through TensorStore, with no JAX or device."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Iterator

from .._memory import Block, NDArray
from .._text import quoted
from .base import Damaged, LazyTensor, require

MANIFEST = "manifest.ocdbt"
_STRINGS = "_strings.json"
_NODE_CACHE_SIZE = 100 << 20


def new_context(tensorstore: Any) -> Any:
    """One that keeps the database's index in memory, but no array data."""
    return tensorstore.Context({"cache_pool#index": {"total_bytes_limit": _NODE_CACHE_SIZE}})


def database_spec(directory: Path) -> dict[str, Any]:
    base = {"driver": "file", "path": f"{directory}/"}
    return {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}


def string_spec(directory: Path, name: str) -> dict[str, Any]:
    file = {"driver": "file", "path": str(directory / _STRINGS)}
    return {"driver": "json", "kvstore": file, "json_pointer": f"/{name}"}


def _cause(error: Exception) -> str:
    """TensorStore's message, without the specs and source locations that it appends."""
    return str(error).partition(" [")[0]


class Arrays:
    """Every spec is made here, from the directory and a name. None is taken from a file."""

    def __init__(
        self, directory: Path, description: dict[str, Any], stack: contextlib.ExitStack
    ) -> None:
        self._tensorstore = require("tensorstore", "orbax")
        self._context = new_context(self._tensorstore)
        self._directory = directory.resolve()
        self._is_database = (directory / MANIFEST).is_file()
        if description.get("use_ocdbt") and not self._is_database:
            raise Damaged(f"its {MANIFEST} file is missing", directory)
        self._is_zarr3 = bool(description.get("use_zarr3"))
        # Earlier releases left out chunks of zeros, so that a lost chunk cannot be told from one.
        self._has_all_chunks = bool(description.get("store_array_data_equal_to_fill_value"))
        self._last_read: list[tuple[str, Block, NDArray]] = []
        stack.callback(self._last_read.clear)
        self.notes = [
            f"{quoted(name)} is a JAX random key, and is read as its integer data"
            for name in _random_keys(directory)
        ]

    @contextlib.contextmanager
    def _as_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, IndexError) as error:
            cause = f"the data of {quoted(name)} is missing, truncated or damaged ({_cause(error)})"
            raise Damaged(cause) from error

    def _store_spec(self, name: str) -> dict[str, Any]:
        if self._is_database:
            return {**database_spec(self._directory), "path": f"{name}/"}
        if ".." in name.split("/"):
            raise Damaged(f"it names an array outside its directory, {quoted(name)}")
        return {"driver": "file", "path": f"{self._directory}/{name}/"}

    def has(self, name: str) -> bool:
        with self._as_damage(name):
            store = self._tensorstore.KvStore.open(self._store_spec(name), context=self._context)
            found = store.result().read("zarr.json" if self._is_zarr3 else ".zarray").result()
            return bool(found.state == "value")

    def _open(self, spec: dict[str, Any]) -> Any:
        return self._tensorstore.open(spec, open=True, read=True, context=self._context).result()

    def string(self, name: str) -> str:
        with self._as_damage(name):
            return str(self._open(string_spec(self._directory, name)).read().result().item())

    def tensor(self, name: str) -> LazyTensor:
        spec = {
            "driver": "zarr3" if self._is_zarr3 else "zarr",
            "kvstore": self._store_spec(name),
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            **({"fill_missing_data_reads": False} if self._has_all_chunks else {}),
        }
        with self._as_damage(name):
            store = self._open(spec)

        def read(block: Block = ()) -> NDArray:
            with self._as_damage(name):
                return store[block].read().result()

        def read_block(block: Block) -> NDArray:
            """A chunk, often the whole array, is decoded whole. It is kept for the next block."""
            chunks = tuple(
                slice(axis.start // step * step, min(-(-axis.stop // step) * step, length))
                for axis, step, length in zip(
                    block, store.chunk_layout.read_chunk.shape, store.shape
                )
            )
            if chunks == block:
                return read(block)
            kept = next((k for k in self._last_read if k[0] == name and _covers(k[1], block)), None)
            if kept is None:
                self._last_read.clear()
                kept = (name, chunks, read(chunks))
                self._last_read.append(kept)
            within = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(block, kept[1]))
            return kept[2][tuple(within)].copy()

        tensor = LazyTensor.of(store.dtype.numpy_dtype, store.shape, read)
        tensor.read_block = read_block
        return tensor


def _covers(outer: Block, inner: Block) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner))


def _random_keys(directory: Path) -> list[str]:
    try:
        listed = json.loads((directory / "array_metadatas" / "process_0").read_bytes())
        arrays = [entry["array_metadata"] for entry in listed["array_metadatas"]]
        return [a["param_name"] for a in arrays if "random_key_impl" in (a["ext_metadata"] or ())]
    except (OSError, ValueError, LookupError, TypeError):
        return []  # the file is optional, and no value depends on it
