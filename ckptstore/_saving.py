from __future__ import annotations

from typing import Any, Mapping

from ._location import StorageOptions, Where, locate
from ._progress import ProgressSetting
from ._saver import PendingSave, Saver
from ._writer import DEFAULT_SHARD_SIZE, SaveOptions, SaveResult

_saver = Saver()


def save(
    path: Where,
    state: Any,
    *,
    metadata: Mapping[Any, Any] | None = None,
    overwrite: bool = True,
    durable: bool = True,
    shard_size: int = DEFAULT_SHARD_SIZE,
    threads: int | None = None,
    progress: ProgressSetting = None,
    storage_options: StorageOptions = None,
) -> SaveResult:
    """Writes a state to the directory `path`.

    Whatever happens, the directory holds the checkpoint that was there or the new one, whole.

    Args:
        state: Any nest of containers, plain values, arrays and stateful objects.
        metadata: A dict of plain values, which `open` reads without the state.
        overwrite: Whether a checkpoint that is already there may be replaced.
        durable: Whether to wait until the checkpoint would survive a power cut.
        shard_size: The most bytes of tensor data in one file.
        threads: How many threads write.
        progress: False for no bar at a terminal, or a function of (bytes done, bytes in all).
        storage_options: For a URL, the options of its fsspec file system.
    """
    options = SaveOptions(
        locate(path, storage_options), metadata, overwrite, durable, shard_size, threads
    )
    return _saver.save(state, lambda: options, progress)


def save_async(
    path: Where,
    state: Any,
    *,
    metadata: Mapping[Any, Any] | None = None,
    overwrite: bool = True,
    durable: bool = True,
    shard_size: int = DEFAULT_SHARD_SIZE,
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> PendingSave:
    """As `save`, but returns once the state has been copied, and writes in the background.

    It first waits for the previous background save, and raises if that one failed.
    """
    options = SaveOptions(
        locate(path, storage_options), metadata, overwrite, durable, shard_size, threads
    )
    return _saver.save_async(state, lambda: options)


def release_arena() -> None:
    """Waits for the save in flight, then frees the copy of the state that `save_async` keeps."""
    _saver.release_arena()
