"""Graphcore's acceptance cases for replicas, which run on two kinds of machine."""

import numpy as np
from keras_support import keras, tf

# Micro batch, replicas, accumulation steps, and the shapes of a loss's and a metric's dequeue.
# There are as many steps in an execution as are accumulated.
M2_ROWS = [
    (4, 1, 1, (1, 4), (1,)),
    (2, 2, 1, (1, 2, 2), (1, 2)),
    (1, 4, 1, (1, 4, 1), (1, 4)),
    (1, 1, 4, (4, 1), (4,)),
    (1, 2, 2, (2, 2, 1), (2, 2)),
]


def batches(values, size):
    """Each sample is its own target."""
    data = np.array(values, "float32").reshape(-1, 1)
    return tf.data.Dataset.from_tensor_slices((data, data)).batch(size, drop_remainder=True)


class Watched:
    """Passes a queue on, and notes the shape of whatever is taken from it."""

    def __init__(self, queue):
        self._queue = queue
        self.shapes = []

    @property
    def enqueued(self):
        return self._queue.enqueued

    def dequeue(self):
        values = self._queue.dequeue()
        if len(values):
            self.shapes.append(tuple(values.shape))
        return values


class BatchEnds(keras.callbacks.Callback):
    """The numbers of the last epoch's batch ends."""

    def on_epoch_begin(self, epoch, logs=None):
        self.numbers = []

    def on_train_batch_end(self, batch, logs=None):
        self.numbers.append(batch)
