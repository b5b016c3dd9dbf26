"""Each system call of a save or a load fails in turn, or is its process's last."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import ckptstore

from . import contenders, shim
from .processes import in_child
from .states import SMALL, state_of, version_of
from .trials import ABSENT, KEPT, outcome_of

pytestmark = pytest.mark.slow

OURS = contenders.ours(threads=1)
ALL = {**OURS, **contenders.CONVERSIONS}
CHANGES = {"create", "write", "fsync", "link", "rename", "unlink", "mkdir", "rmdir"}


def save(contender, root, version):
    contender.saver(root)(version, state_of(version, SMALL))


def copies_of_history(contender, saves):
    original = Path(tempfile.mkdtemp())
    for version in range(1, saves + 1):
        save(contender, original, version)
    for number in itertools.count():
        with tempfile.TemporaryDirectory() as root:
            shutil.copytree(original, root, dirs_exist_ok=True)
            yield number, Path(root)


def data_files(root):
    """A staged manifest that is alone is empty, and stays for an hour."""
    return {file for file in root.rglob("*") if file.is_file() and file.suffix != ".staged"}


def check_recovery(contender, root, acknowledged, context):
    outcome = outcome_of(contender, root, acknowledged)
    assert outcome == KEPT or (acknowledged, outcome) == (0, ABSENT), (outcome, context)
    with shim.watching(root, lambda *_: shim.PROCEED):
        save(contender, root, 9)
    assert outcome_of(contender, root, 9) == KEPT, context
    if contender.has_checksums:
        assert len([f for f in data_files(root) if f.suffix == ".index"]) == 1, context


def fail_each_call(contender, saves, is_lasting):
    for failing, root in copies_of_history(contender, saves):
        calls, before = [], data_files(root)

        def decide(*call, calls=calls, failing=failing):
            calls.append(call)
            fails = len(calls) > failing if is_lasting else len(calls) == failing + 1
            return errno.EIO if fails else shim.PROCEED

        acknowledged = saves
        with shim.watching(root, decide), contextlib.suppress(ckptstore.StorageError):
            save(contender, root, saves + 1)
            acknowledged += 1
        if len(calls) <= failing:
            return failing
        if not is_lasting and outcome_of(contender, root, saves + 1) != KEPT:
            assert data_files(root) == before, calls[failing]
        check_recovery(contender, root, acknowledged, calls[failing])


@pytest.mark.parametrize("name", ALL)
def test_any_call_of_a_save_may_fail(in_memory, name):
    assert in_memory(fail_each_call, ALL[name], ALL[name].history, False) > 10


@pytest.mark.parametrize("name", ["save_async", "Store, keep_last=1", "convert, to shards"])
def test_every_call_from_any_one_on_may_fail(in_memory, name):
    assert in_memory(fail_each_call, ALL[name], ALL[name].history, True) > 10


@pytest.mark.parametrize("name", ["save", "Store, keep_last=1", "convert, to one file"])
def test_any_call_of_a_first_save_may_fail(in_memory, name):
    assert in_memory(fail_each_call, ALL[name], 0, False) > 10


def is_killed(contender, root, version, fatal):
    """Kills a save before its change number `fatal`, if it makes so many."""

    def run():
        changes = itertools.count()

        def decide(call, _):
            if call in CHANGES and next(changes) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

        with shim.watching(root, decide):
            save(contender, root, version)

    try:
        in_child(run)
    except EOFError:
        return True
    return False


def kill_at_each_change(contender, saves):
    """And then the save that recovers, at the same count."""
    for fatal, root in copies_of_history(contender, saves):
        if not is_killed(contender, root, saves + 1, fatal):
            return fatal
        acknowledged = saves if is_killed(contender, root, saves + 2, fatal) else saves + 2
        check_recovery(contender, root, acknowledged, fatal)


@pytest.mark.parametrize("name", ALL)
def test_a_save_may_be_killed_before_any_change(in_memory, name):
    assert in_memory(kill_at_each_change, ALL[name], ALL[name].history) > 5


def restore_after_each_kill_of_a_first_save(contender):
    restored = []
    for fatal, root in copies_of_history(contender, 0):
        if not is_killed(contender, root, 1, fatal):
            return restored
        restored.append(ckptstore.Store(root / "run").restore(state_of(0, SMALL)) is not None)


def test_a_run_that_is_killed_in_its_first_save_can_start_again(in_memory):
    restored = in_memory(restore_after_each_kill_of_a_first_save, OURS["Store, keep_last=1"])
    assert restored == sorted(restored)
    assert set(restored) == {False, True}


def fail_each_call_of_a_load(contender):
    errors = ckptstore.StorageError, ckptstore.CorruptCheckpointError
    for failing, root in copies_of_history(contender, contender.history):
        calls = itertools.count()

        def decide(*_, calls=calls, failing=failing):
            return errno.EIO if next(calls) == failing else shim.PROCEED

        with shim.watching(root, decide), contextlib.suppress(*errors):
            assert version_of(contender.load(root)) == contender.history
        if next(calls) <= failing:
            return failing


@pytest.mark.parametrize("name", OURS)
def test_a_load_with_a_failing_call_is_right_or_raises(in_memory, name):
    assert in_memory(fail_each_call_of_a_load, OURS[name]) > 10
