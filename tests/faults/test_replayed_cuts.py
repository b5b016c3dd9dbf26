"""Power cuts at every moment, worked out from the system calls that a save really makes."""

import contextlib
import errno
import itertools
import shutil
import tempfile
from pathlib import Path

import pytest

import ckptstore

from . import contenders, shim
from .replay import Recording
from .states import SMALL, state_of
from .trials import ABSENT, KEPT, UNREADABLE

pytestmark = pytest.mark.slow

OURS = contenders.ours(threads=1)
ALL = {**OURS, **contenders.CONVERSIONS}


def save_versions(contender, root, recording, versions):
    save = contender.saver(root)
    for version in versions:
        save(version, state_of(version, SMALL))
        recording.acknowledge(version)


def record_saves(contender):
    root = Path(tempfile.mkdtemp())
    recording = Recording(root)
    with shim.watching(root, recording.observe):
        save_versions(contender, root, recording, range(1, contender.history + 2))
    return recording


def harm_in(outcomes):
    return (found for found in outcomes if found[1] != KEPT and found != (0, ABSENT))


def cut_throughout(contender):
    return set(harm_in(record_saves(contender).outcomes(contender)))


@pytest.mark.parametrize("name", ALL)
def test_no_cut_does_harm(in_memory, name):
    assert in_memory(cut_throughout, ALL[name]) == set()


def test_a_save_without_syncs_is_caught(in_memory):
    harm = in_memory(cut_throughout, contenders.Plain(durable=False))
    assert harm >= {(1, ABSENT), (1, UNREADABLE), (2, UNREADABLE)}


def remove_each_sync(contender):
    """Returns what each one synced, and whether any cut does harm without it."""
    recording = record_saves(contender)
    return [
        (path, any(harm_in(recording.outcomes(contender, events, start))))
        for path, events, start in recording.without_each_sync()
    ]


@pytest.mark.parametrize("name", ALL)
def test_without_any_one_sync_some_cut_does_harm(in_memory, name):
    syncs = in_memory(remove_each_sync, ALL[name])
    spare = [Path(path) for path, is_needed in syncs if not is_needed]
    assert len(syncs) - len(spare) >= 4
    if name in contenders.CONVERSIONS:
        # They sync both ends of a rename from or to a directory of their own; here one is enough.
        spare = [path for path in spare if path.suffix]
    assert spare == []


def cut_after_a_save_to_a_copy(contender):
    """Returns the harm, and how many files the save linked."""
    original, root = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    for version in range(1, contender.history + 1):
        contender.saver(original)(version, state_of(version, SMALL))
    recording = Recording(root)
    with shim.watching(root, recording.observe):
        shutil.copytree(original, root, dirs_exist_ok=True)
        copied = {file.stat().st_ino for file in root.rglob("ckpt-*")}
        save_versions(contender, root, recording, [version + 1])
    linked = copied & {file.stat().st_ino for file in root.rglob("ckpt-*")}
    outcomes = recording.outcomes(contender, start=len(recording.events) - 1)
    return set(harm_in(outcomes)), len(linked)


def test_a_linked_shard_is_durable_though_the_store_was_copied_without_syncs(in_memory):
    assert in_memory(cut_after_a_save_to_a_copy, OURS["Store, incremental"]) == (set(), 1)


def end_at_sync(contender, failing, is_fatal):
    """Then recovers. If `is_fatal`, no later call of that save works, as if it was killed there."""
    root = Path(tempfile.mkdtemp())
    recording, syncs, failed_at = Recording(root), itertools.count(), []

    def decide(call, path):
        fails = is_fatal if failed_at else call == "fsync" and next(syncs) == failing
        failed_at.extend([len(recording.events)] * fails)
        recording.observe(call, path, fails)
        return errno.EIO if fails else shim.PROCEED

    version = contender.history + 1
    with shim.watching(root, recording.observe):
        save_versions(contender, root, recording, range(1, version))
    with shim.watching(root, decide), contextlib.suppress(ckptstore.StorageError):
        save_versions(contender, root, recording, [version])
    if not failed_at:
        return None
    with shim.watching(root, recording.observe):
        contender.tidy(root)
        save_versions(contender, root, recording, [version + 1])
    with contextlib.closing(recording):
        return set(harm_in(recording.outcomes(contender, start=failed_at[0])))


def end_at_each_sync(contender, is_fatal):
    harms = (end_at_sync(contender, failing, is_fatal) for failing in itertools.count())
    return list(itertools.takewhile(lambda harm: harm is not None, harms))


@pytest.mark.parametrize(
    ("name", "is_fatal"),
    [
        ("save", True),
        ("save_async", False),
        ("Store, keep_last=1", True),
        ("Store, incremental", False),
        ("convert, to one file", False),
    ],
)
def test_no_cut_does_harm_after_a_save_that_ends_at_a_sync(in_memory, name, is_fatal):
    harms = in_memory(end_at_each_sync, ALL[name], is_fatal)
    assert len(harms) >= 2
    assert harms == [set()] * len(harms)
