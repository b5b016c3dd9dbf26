"""Trains, and is killed while the second epoch's checkpoint is being written."""

import os
import signal
import sys

from keras_support import fit, network

import ckptstore
from ckptstore import _core
from ckptstore.adapters.keras import CheckpointCallback

initial, directory = sys.argv[1:]
save = _core.save


def save_or_die(storage, directory, sources, options, threads, progress):
    if options.step == 12:
        # Progress is reported as data is written, which is before the commit.
        def progress(done, total):
            if done:
                os.kill(os.getpid(), signal.SIGKILL)

    return save(storage, directory, sources, options, threads, progress)


_core.save = save_or_die
model = network(seed=None)
ckptstore.restore(initial, model)
fit(model, CheckpointCallback(directory), epochs=4)
