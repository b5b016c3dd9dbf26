"""`tensorflow.python.ipu.ipu_outfeed_queue.IPUOutfeedQueue`, in its default mode ALL (D13)."""

import threading

import numpy as np
import tensorflow as tf

# Set by the model while it traces the program that all its replicas run.
tracing = threading.local()


class IPUOutfeedQueue:
    def __init__(self):
        self._graphs = []
        self._rows = []
        self._lock = threading.Lock()
        self._row = []

    @property
    def enqueued(self):
        """Whether an enqueue was traced, not whether data is waiting."""
        return bool(self._graphs)

    def enqueue(self, tensor):
        if tf.executing_eagerly():
            raise RuntimeError("an outfeed can only be fed from a program on the IPU")
        replica, replicas = tracing.replica, tracing.replicas
        graph = (tf.compat.v1.get_default_graph(), replica)
        if graph in self._graphs:
            raise ValueError("an outfeed can be enqueued to only once in a graph")
        self._graphs.append(graph)

        def arrive(value):
            with self._lock:
                self._row.append(np.array(value))
                if len(self._row) == replicas:
                    self._rows.append(np.stack(self._row) if replicas > 1 else self._row[0])
                    self._row = []

        tf.numpy_function(arrive, [tf.stop_gradient(tensor)], [])

    def dequeue(self):
        """Drains it: (n, replicas, ...), or (n, ...) with one replica. n may be 0."""
        if not self.enqueued:
            raise ValueError("nothing has been enqueued to this outfeed")
        with self._lock:
            rows, self._rows = self._rows, []
        return tf.constant(np.array(rows, np.float32))
