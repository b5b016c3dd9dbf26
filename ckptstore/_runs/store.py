from __future__ import annotations

import errno
import functools
import os
import time
import warnings
from typing import Any, Callable, Iterable, Iterator, Mapping

from .._arguments import thread_count, whole_number
from .._errors import CheckpointExistsError, CheckpointNotFoundError, StorageError, message_of
from .._groups.group import DEFAULT_TIMEOUT
from .._groups.joining import join
from .._loading import load
from .._location import Location, StorageOptions, Where, locate
from .._progress import ProgressSetting
from .._restoring import RestoreResult, restore
from .._saver import PendingSave, Saver
from .._text import printable
from .._verifying import verify
from .._writer import DEFAULT_SHARD_SIZE, SaveOptions, SaveResult, logger
from . import pruning
from .directory import PINNED, StepDirectory, StoreDirectory, tag_mark
from .leading import read_together
from .listing import best_of, recorded_ranking
from .resuming import from_newest_sound, read_step
from .retention import Retention


def _as_floats(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    floats = {}
    for name, value in (metrics or {}).items():
        try:
            if isinstance(value, (str, bytes)):
                raise TypeError
            str.encode(name)
            floats[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"metrics maps names to single numbers, not {name!r} to {value!r}. "
                "Put other values in the state, or in metadata"
            ) from None
    return floats


class Store:
    """A directory with a checkpoint for each saved step of a training run.

    A step is kept if any rule keeps it, or if it is the latest, pinned or tagged. With no rule,
    all are kept. Opening a store changes nothing on disk.

    Args:
        keep_last: Keeps this many of the highest steps.
        keep_every: Keeps the steps that are multiples of this.
        keep_best: Keeps this many of the best steps, by the metric `monitor`.
        mode: "min" or "max": which end of `monitor` is the best.
        incremental: Whether tensors that have not changed are linked, and not written again.
        compress: Whether to compress the tensors, losslessly.
        on_commit: Called with the result of each save, once it is durable. After `save_async`,
            that is on the background thread. In a group, it is on rank 0 alone.
        shard_size: The most bytes of tensor data in one file.
        threads: How many threads write and read.
        storage_options: For a URL, the options of its fsspec file system.
        group: A torch process group, "jax" or "mpi". Every rank of it then calls `save`,
            `save_async` and `restore`; the other methods stay local.
        timeout: The seconds for which a rank waits for the others.
    """

    def __init__(
        self,
        root: Where,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        monitor: str | None = None,
        mode: str = "min",
        *,
        incremental: bool = False,
        compress: bool = False,
        on_commit: Callable[[SaveResult], object] | None = None,
        shard_size: int = DEFAULT_SHARD_SIZE,
        threads: int | None = None,
        storage_options: StorageOptions = None,
        group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._retention = Retention(keep_last, keep_every, keep_best, monitor, mode)
        self._incremental, self._compress = incremental, compress
        self._group = join(group, timeout)
        self._on_commit = on_commit
        self._shard_size = whole_number("shard_size", shard_size, 1)
        self._threads = thread_count(threads) or None
        self._directory = StoreDirectory(locate(root, storage_options))
        self._directory.check_is_no_checkpoint()
        if not isinstance(root, Location) and os.path.islink(root) and not os.path.exists(root):
            raise self._not_found(f"gone: {os.fsdecode(root)} is a link that leads nowhere")
        self._saver = Saver()
        self._damaged: set[str] = set()
        self._has_saved = False
        self._has_checked_monitor = False

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ckptstore.Store({self._directory.root!r})"

    def save(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        *,
        metadata: Mapping[Any, Any] | None = None,
        overwrite: bool = False,
        pin: bool = False,
        tag: str | None = None,
        progress: ProgressSetting = None,
    ) -> SaveResult:
        """Saves a step durably, then applies the retention rules.

        A step that is already there is replaced only with `overwrite`, or if it is damaged.
        """
        options = functools.partial(self._options, step, metrics, metadata, overwrite, pin, tag)
        return self._saver.save(state, options, progress, self._group)

    def save_async(
        self,
        step: int,
        state: Any,
        metrics: Mapping[str, Any] | None = None,
        *,
        metadata: Mapping[Any, Any] | None = None,
        overwrite: bool = False,
        pin: bool = False,
        tag: str | None = None,
    ) -> PendingSave:
        """As `save`, but returns once the state has been copied, and writes in the background."""
        options = functools.partial(self._options, step, metrics, metadata, overwrite, pin, tag)
        return self._saver.save_async(state, options, self._group)

    def wait(self) -> SaveResult | None:
        """Waits for the last background save, and returns its result or raises its failure."""
        return self._saver.wait()

    def close(self) -> None:
        """Waits as `wait` does, and frees the copy of the state. The store can still be used."""
        self._saver.release_arena()

    def restore(
        self,
        target: Any,
        step: int | str | None = None,
        *,
        strict: bool = True,
        atomic: bool = True,
        rename: Mapping[str, str] | None = None,
        progress: ProgressSetting = None,
    ) -> RestoreResult | None:
        """Restores a step or a tag; by default, the newest step that is sound.

        Returns None if the store is empty. The options are those of `ckptstore.restore`.
        """
        read = functools.partial(
            restore,
            target=target,
            strict=strict,
            atomic=atomic,
            rename=rename,
            threads=self._threads,
            progress=progress,
            group=self._group,
        )
        if self._group.size == 1:
            return next(iter(self._read(step, read)), None)
        self._group.together(f"restore {'the newest step' if step is None else step}", self.wait)
        search = functools.partial(self._read, step)
        return next(iter(read_together(self._group, self._directory.location, search, read)), None)

    def load(
        self,
        step: int | str | None = None,
        *,
        framework: str | None = None,
        select: str | Iterable[str] | None = None,
        device: Any = None,
        progress: ProgressSetting = None,
    ) -> Any:
        """Loads a step or a tag; by default, the newest step that is sound.

        The options are those of `ckptstore.load`.
        """
        read = functools.partial(
            load,
            framework=framework,
            select=select if select is None or isinstance(select, str) else list(select),
            device=device,
            threads=self._threads,
            progress=progress,
        )
        for state in self._read(step, read):
            return state
        raise self._not_found("no checkpoints")

    def steps(self) -> list[int]:
        """The committed steps, in ascending order."""
        return sorted(each.step for each in self._directory.newest_first() if each.committed)

    def latest_step(self) -> int | None:
        return next((each.step for each in self._directory.newest_first() if each.committed), None)

    def best_step(self) -> int | None:
        """By `monitor`; without one, by the metric that the latest step was saved under."""
        manifests = pruning.readable_manifests(self._directory.newest_first(), self._damaged)
        ranking = self._ranking() or recorded_ranking(manifests)
        if ranking is None and manifests:
            raise ValueError("best_step needs a Store with monitor, the metric to rank by")
        return best_of(manifests, ranking)

    def metrics(self, step: int | str) -> dict[str, float]:
        return self._find(step).manifest()["metrics"]

    def path(self, step: int | str) -> str:
        """The directory of a committed step, for `ckptstore.open` and the like."""
        return self._find(step).path

    def follow(
        self, after: int | None = None, *, timeout: float | None = None, poll: float = 1.0
    ) -> Iterator[int]:
        """Yields each step above `after`, in order, as any process commits it.

        Ends once no new step has come for `timeout` seconds.
        """
        last = -1 if after is None else after
        waiting_since = time.monotonic()
        while True:
            before = last
            for step in self._directory.numbers():
                if step > last and self._directory.at(step).committed:
                    yield step
                    last = step
            if last != before:
                waiting_since = time.monotonic()
                continue
            left = poll if timeout is None else timeout - (time.monotonic() - waiting_since)
            if left <= 0:
                return
            time.sleep(min(poll, left))

    def pin(self, step: int | str) -> None:
        """Keeps a step, whatever the rules say."""
        self._settled(step).set_mark(PINNED, True)

    def unpin(self, step: int | str) -> None:
        self._settled(step).set_mark(PINNED, False)

    def tag(self, step: int | str, tag: str) -> None:
        """Names a step, and keeps it. The tag leaves any other step that had it."""
        mark = tag_mark(tag)
        directory = self._settled(step)
        directory.set_mark(mark, True)
        self._remove_mark(mark, except_from=directory.step)

    def untag(self, tag: str) -> None:
        self.wait()
        self._remove_mark(tag_mark(tag))

    def tags(self) -> dict[str, int]:
        directories = reversed(list(self._directory.newest_first()))
        return {tag: each.step for each in directories if each.committed for tag in each.tags}

    def prune(self, *, dry_run: bool = False) -> list[int]:
        """Applies the retention rules now, and returns the steps that they remove."""
        self.wait()
        return self._prune(None, dry_run)

    def _ranking(self) -> tuple[str, str] | None:
        monitor = self._retention.monitor
        return None if monitor is None else (monitor, self._retention.mode)

    def _not_found(self, what: str) -> CheckpointNotFoundError:
        message = f"the store at {printable(self._directory.root)} has {what}"
        return CheckpointNotFoundError(errno.ENOENT, message)

    def _find(self, step: int | str) -> StepDirectory:
        if isinstance(step, str):
            tags = self.tags()
            if step not in tags:
                raise self._not_found(f"no tag {step!r}; its tags are {sorted(tags)}")
            step = tags[step]
        directory = self._directory.at(whole_number("step", step, 0))
        if not directory.committed:
            raise self._not_found(f"no step {step}; its latest steps are {self.steps()[-5:]}")
        return directory

    def _settled(self, step: int | str) -> StepDirectory:
        self.wait()
        return self._find(step)

    def _read(self, step: int | str | None, read: Callable[[Location], Any]) -> list[Any]:
        if step is not None:
            return [read_step(self._settled(step), read, self._damaged)]
        self.wait()
        return from_newest_sound(self._directory, read, self._damaged)

    def _remove_mark(self, mark: str, except_from: int | None = None) -> None:
        for directory in self._directory.newest_first():
            if mark in directory.marks and directory.step != except_from:
                directory.set_mark(mark, False)

    def _options(
        self,
        step: int,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        overwrite: bool,
        pin: bool,
        tag: str | None,
    ) -> SaveOptions:
        step = whole_number("step", step, 0)
        if tag is not None:
            tag_mark(tag)
        floats = _as_floats(metrics)
        after_commit = None
        if self._group.rank == 0:
            overwrite = overwrite or self._may_replace(self._directory.at(step))
            self._before_first_save(step)
            after_commit = functools.partial(self._after_commit, step, pin, tag)
        return SaveOptions(
            self._directory.location_of(step),
            metadata,
            overwrite=overwrite,
            durable=True,
            shard_size=self._shard_size,
            threads=self._threads,
            step=step,
            compress=self._compress,
            incremental=self._incremental,
            base=self._base_for(step) if self._incremental else None,
            metrics=floats,
            ranking=self._ranking(),
            after_commit=after_commit,
        )

    def _base_for(self, step: int) -> Location | None:
        """The nearest step of this run, whose shards the save may reuse."""
        earlier = (n for n in reversed(self._directory.numbers()) if n <= step)
        found = map(self._directory.at, earlier)
        return next((d.location for d in found if d.committed and "link" not in d.marks), None)

    def _warn_of_later_steps(self, step: int) -> None:
        later = map(self._directory.at, (n for n in self._directory.numbers() if n > step))
        sound = sorted(pruning.readable_manifests(later, self._damaged))
        if sound:
            warnings.warn(
                f"saving step {step} below step {sound[-1]} of {printable(self._directory.root)}: "
                "retention and the next restore go by the higher one. To go back for good, move "
                "the later steps away",
                stacklevel=2,
            )

    def _may_replace(self, directory: StepDirectory) -> bool:
        """Raises if a sound checkpoint is in the way."""
        try:
            if not directory.committed:
                return False
            known_damaged = not pruning.readable_manifests([directory], self._damaged)
            if known_damaged or not verify(directory.location, progress=False).ok:
                logger.warning("replacing step %d, which is damaged", directory.step)
                return True
        except CheckpointNotFoundError:
            return False
        raise CheckpointExistsError(
            errno.EEXIST,
            f"step {directory.step} is already in {printable(self._directory.root)}. "
            "Pass overwrite=True to replace it",
        )

    def _before_first_save(self, step: int) -> None:
        if not self._has_saved:
            self._warn_of_later_steps(step)
            self._has_saved = True
            # What a killed run left may be the very space that this save needs.
            self._tidy(lambda: pruning.remove_leftovers(list(self._directory.newest_first()), 0))

    def _after_commit(self, step: int, pin: bool, tag: str | None, result: SaveResult) -> None:
        if pin:
            self.pin(step)
        if tag is not None:
            self.tag(step, tag)
        if not self._retention.keeps_all:
            self._check_monitor(result.metrics)
            self._tidy(lambda: self._prune(step, dry_run=False))
        if self._on_commit is not None:
            self._on_commit(result)

    def _check_monitor(self, metrics: Mapping[str, float]) -> None:
        monitor = self._retention.monitor
        if self._has_checked_monitor or not self._retention.keep_best or not metrics:
            return
        self._has_checked_monitor = True
        if monitor not in metrics and self.best_step() is None:
            warnings.warn(
                f"keep_best has nothing to rank: no step has the metric {monitor!r} yet "
                f"(this one has {sorted(metrics)})",
                stacklevel=2,
            )

    def _tidy(self, action: Callable[[], object]) -> None:
        """Failing to delete must not make a good save look lost."""
        try:
            action()
        except StorageError as error:
            warnings.warn(f"old files were left in the store: {message_of(error)}", stacklevel=2)

    def _prune(self, just_saved: int | None, dry_run: bool) -> list[int]:
        directories = list(self._directory.newest_first())
        unwanted = pruning.steps_to_remove(directories, self._retention, self._damaged, just_saved)
        if not dry_run:
            for directory in unwanted:
                directory.remove()
                logger.info("removed %s", printable(directory.path))
            pruning.remove_leftovers(directories, orphans_before=just_saved or 0)
        return [directory.step for directory in unwanted]
