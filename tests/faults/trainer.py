"""The processes that save, and a record of what they have acknowledged that outlives them."""

import functools
import gc
import itertools
import mmap
import os
import tempfile
import time

from .processes import Child
from .states import LARGE, state_of


class Trainer:
    """Has a process for each rank, and starts new ones after a kill."""

    def __init__(self, contender):
        self._contender = contender
        self._ranks = []
        # For each rank, the last version that it began to save, and the last that it finished.
        record = memoryview(mmap.mmap(-1, 16 * contender.ranks)).cast("q")
        self._begun, self._finished = record[::2], record[1::2]
        self.seconds_per_save = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    @property
    def acknowledged(self):
        return max(self._finished)

    @property
    def begun(self):
        return max(self._begun)

    def save(self, root, version, length=LARGE):
        """Returns the failures."""
        self._send(root, version, version + 1, length)
        return self.wait()

    def save_history(self, root):
        """Returns the next version."""
        for version in range(1, self._contender.history + 1):
            failures = self.save(root, version)
            assert not failures, failures
        return version + 1

    def keep_saving(self, root, version):
        """Returns once the first save has begun. They go on until one fails."""
        self._send(root, version, None, LARGE)
        while self.begun < version and not self._ranks[0].pipe.poll(0):
            time.sleep(1e-4)

    def wait(self):
        failures = []
        for rank in list(self._ranks):
            try:
                failure, self.seconds_per_save = rank.pipe.recv()
            except EOFError:
                self.stop()
                return ["the process died"]
            failures += [failure] if failure else []
        return failures

    def kill(self, rank):
        """Returns whether it was in a save."""
        self._ranks[rank].close()
        return self._begun[rank] > self._finished[rank]

    def stop(self):
        for rank in self._ranks:
            rank.close()
        self._ranks = []

    def _send(self, *order):
        if not self._ranks:
            meeting = os.path.join(tempfile.mkdtemp(), "ranks") if len(self._begun) > 1 else None
            for rank in range(self._contender.ranks):
                self._ranks.append(Child(functools.partial(self._serve, rank, meeting)))
        for number, rank in enumerate(self._ranks):
            self._begun[number] = self._finished[number] = order[1] - 1
            rank.pipe.send(order)

    def _serve(self, rank, meeting, pipe):
        gc.freeze()
        group = meeting and self._contender.join(rank, meeting)
        saver = functools.lru_cache(maxsize=1)(lambda root: self._contender.saver(root, group))
        while True:
            root, first, end, length = pipe.recv()
            failure, started = None, time.perf_counter()
            try:
                save = saver(root)
                for version in range(first, end) if end else itertools.count(first):
                    state = state_of(version, length)
                    self._begun[rank] = version
                    save(version, state)
                    self._finished[rank] = version
            except BaseException as error:  # as PyTorch's CheckpointException is
                failure = repr(error)
            if failure:
                gc.collect()  # a file that is still open would keep its disk from being unmounted
            pipe.send((failure, time.perf_counter() - started))
