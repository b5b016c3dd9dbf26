"""One save, from a state to a committed checkpoint."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

from . import _core, _frameworks
from ._arguments import thread_count, whole_number
from ._layers import recording
from ._location import Location
from ._progress import Progress, ProgressSetting
from ._text import printable, size_text
from ._tree.encoding import Explain, encode_metadata, encode_state

DEFAULT_SHARD_SIZE = 4 << 30

logger = logging.getLogger("ckptstore")


@dataclass(frozen=True)
class SaveResult:
    path: str
    step: int | None
    metrics: dict[str, float]
    bytes: int  # written to disk
    stall: float  # the seconds for which the caller was held up
    seconds: float  # spent on writing and committing

    @property
    def bandwidth(self) -> float:
        """In bytes per second."""
        return self.bytes / self.seconds


@dataclass(frozen=True)
class SaveOptions:
    location: Location
    metadata: Mapping[Any, Any] | None
    overwrite: bool
    durable: bool
    shard_size: int
    threads: int | None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    ranking: tuple[str, str] | None = None
    before_writing: Callable[[], None] | None = None
    after_commit: Callable[[SaveResult], None] | None = None
    layers: bytes | None = None  # the record of them, if the state has no live model to give it


class Writer:
    """Making one refuses whatever cannot be saved; nothing is written until `write`."""

    def __init__(
        self, state: Any, options: SaveOptions, explain: Explain = _frameworks.explain
    ) -> None:
        self.options = options
        self._shard_size = whole_number("shard_size", options.shard_size, 1)
        self._threads = thread_count(options.threads)
        metadata = {} if options.metadata is None else options.metadata
        if not isinstance(metadata, Mapping):
            raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}")
        objects: dict[str, Any] = {}
        tree, sources = encode_state(state, explain, objects)
        self._sections = {
            "tree": tree,
            "metadata": encode_metadata(dict(metadata), _frameworks.explain),
        }
        layers = options.layers or recording.record(objects)
        if layers:
            self._sections[recording.SECTION] = layers
        self._sources = _core.Sources(tuple(sources))

    def snapshot(self, arena: _core.Arena) -> None:
        """From here on, the state may change or go."""
        self._sources = arena.snapshot(self._sources, self._threads)

    def _for_core(self) -> _core.SaveOptions:
        native = _core.SaveOptions()
        native.sections = self._sections
        native.step = self.options.step
        native.metrics = list(self.options.metrics.items())
        native.ranking = self.options.ranking
        native.overwrite = bool(self.options.overwrite)
        native.durable = bool(self.options.durable)
        native.shard_size = self._shard_size
        return native

    def write(self, stall: Callable[[], float], progress: ProgressSetting) -> SaveResult:
        options = self.options
        if options.before_writing:
            options.before_writing()
        started = time.perf_counter()
        with Progress("Saving", progress) as shown:
            where = options.location
            manifest = _core.save(
                where.storage,
                where.key,
                self._sources,
                self._for_core(),
                self._threads,
                shown.whole(),
            )
        seconds = time.perf_counter() - started
        size = manifest["stored_bytes"]
        result = SaveResult(
            options.location.path, options.step, options.metrics, size, stall(), seconds
        )
        logger.info(
            "saved %s: %s in %.3f s (%s/s), stall %.3f s",
            *(printable(result.path), size_text(size), seconds),
            *(size_text(result.bandwidth), result.stall),
        )
        if options.after_commit:
            options.after_commit(result)
        return result
