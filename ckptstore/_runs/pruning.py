"""Applying a retention policy to a store, without ever taking its last sound checkpoint."""

from __future__ import annotations

from typing import Container, Iterable

from .. import _core
from .._verifying import verify
from .directory import StepDirectory, with_manifests
from .retention import Retention


def readable_manifests(
    directories: Iterable[StepDirectory], damaged: Container[str]
) -> dict[int, _core.Manifest]:
    """By step. `damaged` holds the attempts that are known not to load."""
    return {
        directory.step: manifest
        for directory, manifest in with_manifests(directories)
        if not isinstance(manifest, Exception) and manifest["attempt"] not in damaged
    }


def _is_as_sound(fresh: _core.Manifest, old: _core.Manifest) -> bool:
    """Whether the old step shares each shard that the fresh one reused without reading it all."""
    return all(origin in old["origins"] for origin, trusted in fresh["origins"].items() if trusted)


def steps_to_remove(
    directories: list[StepDirectory],
    retention: Retention,
    damaged: set[str],
    just_saved: int | None,
) -> list[StepDirectory]:
    """Oldest first. A step that is known not to load takes no place, and is left for a person."""
    by_step = {directory.step: directory for directory in directories}
    manifests = readable_manifests(directories, damaged)
    while True:
        kept = retention.kept({step: manifest["metrics"] for step, manifest in manifests.items()})
        unwanted = [
            by_step[step]
            for step in sorted(manifests)
            if step not in kept and step != just_saved and not by_step[step].marks
        ]
        fresh = None if just_saved is None else manifests.get(just_saved)
        if not unwanted or (
            fresh and all(_is_as_sound(fresh, manifests[d.step]) for d in unwanted)
        ):
            return unwanted
        # With no fresh commit to rely on, the step that a run would resume from must prove sound.
        latest = max(manifests)
        if verify(by_step[latest].location).ok:
            by_step[latest].sync()  # its save may have been killed just before it did so
            return unwanted
        damaged.add(manifests.pop(latest)["attempt"])


def remove_leftovers(directories: list[StepDirectory], orphans_before: int) -> None:
    """Takes what dead saves left, and what interrupted removals left below a step."""
    for directory in directories:
        if directory.condition in ("unfinished", "empty", "orphaned"):
            directory.remove_leftovers(directory.step < orphans_before and not directory.marks)
