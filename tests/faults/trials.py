"""Real faults. Each function takes a contender and a number of trials, and counts the outcomes."""

import collections
import functools
import itertools
import os
import random
import resource
import shutil
import signal
import tempfile
import time
from pathlib import Path

from support import flip_bit

from . import disks
from .processes import Child
from .states import LARGE, SMALL, TENSORS, state_of, version_of
from .trainer import Trainer

KEPT = "kept"  # the last acknowledged save loads, or a later one
ROLLED_BACK = "rolled back"  # an earlier one loads
ABSENT = "absent"
UNREADABLE = "unreadable"
WRONG = "wrong"  # something loads, with no error, that was never saved
CRASHED = "crashed"  # loading ended the process, or hung

_DISK_SIZE = 64 << 20
_LONGEST_LOAD = 60  # seconds


def outcome_of(contender, root, acknowledged):
    try:
        state = contender.load(root)
    except FileNotFoundError:
        return ABSENT
    except KeyboardInterrupt:
        raise
    except BaseException:  # as PyTorch's CheckpointException is
        return UNREADABLE
    version = version_of(state)
    return WRONG if version is None else KEPT if version >= acknowledged else ROLLED_BACK


def _warm_trainer(contender):
    contender.prepare()
    with tempfile.TemporaryDirectory() as root:
        contender.saver(Path(root))(1, state_of(1, LARGE))
        assert outcome_of(contender, Path(root), 1) == KEPT
    return Trainer(contender)


def _load_with_each_flip(contender, root, version, flips, pipe):
    # One bit can make a pickle ask for tens of gigabytes.
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    for flip in flips:
        signal.alarm(_LONGEST_LOAD)
        flip_bit(*flip)
        outcome = outcome_of(contender, root, version)
        flip_bit(*flip)
        pipe.send(outcome)


def flip_bits(contender, count):
    """One at a time, anywhere in a checkpoint that is small, so that many hit its metadata."""
    chance, outcomes = random.Random(0), []
    root, version = Path(tempfile.mkdtemp()), contender.history + 1
    with _warm_trainer(contender) as trainer:
        assert not any(trainer.save(root, each, SMALL) for each in range(1, version + 1))
    sizes = {file: file.stat().st_size for file in sorted(root.rglob("*")) if file.is_file()}
    files = chance.choices(list(sizes), sizes.values(), k=count)
    flips = [(file, chance.randrange(sizes[file]), chance.randrange(8)) for file in files]
    while len(outcomes) < count:
        rest = flips[len(outcomes) :]
        loader = Child(functools.partial(_load_with_each_flip, contender, root, version, rest))
        try:
            for _ in rest:
                outcomes.append(loader.pipe.recv())
        except EOFError:
            flip_bit(*flips[len(outcomes)])
            outcomes.append(CRASHED)
        loader.close()
    assert outcome_of(contender, root, version) == KEPT
    return collections.Counter(outcomes)


def _save_for_a_while(trainer, root, version, chance):
    seconds = chance.uniform(0, 1.5 * trainer.seconds_per_save)
    trainer.keep_saving(root, version)
    time.sleep(seconds)


def kill(contender, count):
    """SIGKILL, for one rank and then the rest. A kill between two saves counts only if it harms."""
    chance, outcomes = random.Random(0), collections.Counter()
    with _warm_trainer(contender) as trainer:
        while sum(outcomes.values()) < count:
            root = Path(tempfile.mkdtemp())
            _save_for_a_while(trainer, root, trainer.save_history(root), chance)
            was_saving = trainer.kill(chance.randrange(contender.ranks))
            if contender.ranks > 1:
                time.sleep(chance.uniform(0, trainer.seconds_per_save))
            trainer.stop()
            outcome = outcome_of(contender, root, trainer.acknowledged)
            outcomes[outcome] += was_saving or outcome != KEPT
            shutil.rmtree(root)
    return +outcomes


def fill_disk(contender, count):
    """The state doubles, with too little room. A save that fits counts only if it harms."""
    chance, outcomes = random.Random(0), collections.Counter()
    with disks.tmpfs(16 << 20) as disk, _warm_trainer(contender) as trainer:
        while sum(outcomes.values()) < count:
            root = Path(tempfile.mkdtemp(dir=disk))
            version = trainer.save_history(root)
            room = chance.randrange(2 * LARGE * 4 * TENSORS + (32 << 10))
            with open(disk / "filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - room)
            failures = trainer.save(root, version, 2 * LARGE)
            outcome = outcome_of(contender, root, trainer.acknowledged)
            outcomes[outcome] += bool(failures) or outcome != KEPT
            (disk / "filler").unlink()
            shutil.rmtree(root)
    return +outcomes


POWER_CUTS = list(
    itertools.product(
        ["auto_da_alloc", "noauto_da_alloc"],  # whether ext4 rescues a replacement with no fsync
        [False, True],  # whether the journal commits just before the cut
        ["after a first save", "after an overwrite", "during an overwrite"],
    )
)


def cut_power(contender, count):
    """Takes the cases of POWER_CUTS in turn."""
    chance, outcomes = random.Random(0), collections.Counter()
    with disks.ext4(_DISK_SIZE) as disk, _warm_trainer(contender) as trainer:
        disk.boot(POWER_CUTS[0][0])
        for number in range(count):
            _, commit_journal, moment = POWER_CUTS[number % len(POWER_CUTS)]
            root = disk.path / str(number)
            root.mkdir()
            version = 1 if moment == "after a first save" else trainer.save_history(root)
            disk.settle()
            if moment == "during an overwrite":
                _save_for_a_while(trainer, root, version, chance)
                acknowledged = trainer.acknowledged
                disk.cut_power(commit_journal)
                trainer.stop()
            else:
                assert not trainer.save(root, version)
                acknowledged = version
                disk.cut_power(commit_journal)
            disk.boot(POWER_CUTS[(number + 1) % len(POWER_CUTS)][0])
            outcomes[outcome_of(contender, root, acknowledged)] += 1
            shutil.rmtree(root, ignore_errors=True)
    return outcomes
