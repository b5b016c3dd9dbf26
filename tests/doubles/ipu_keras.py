"""The loops of Graphcore's Keras (D12), around the layers, losses and callbacks of a real Keras 2.

Hooks fire once for each execution, with each replica's step number. The logs hold the last
replica's running mean. With asynchronous callbacks, batch hooks come on another thread, once for
each step and replica, and reading a weight from there is an error.
"""

import concurrent.futures
import itertools

import numpy as np
import tensorflow as tf

from . import ipu_keras_outfeed


def sequential_class(keras, replicas):
    """What `keras.Sequential` is within an IPUStrategy's scope, given so many IPUs."""

    class Sequential(keras.Sequential):
        _accumulated = 1
        _is_asynchronous = False

        def set_gradient_accumulation_options(self, gradient_accumulation_steps_per_replica):
            self._accumulated = gradient_accumulation_steps_per_replica

        def set_asynchronous_callbacks(self, asynchronous):
            self._is_asynchronous = asynchronous

        def fit(self, data, *, epochs=1, steps_per_epoch=None, callbacks=None, verbose=0):
            loop = _Loop(self, replicas, data, steps_per_epoch, training=True)
            hooks = keras.callbacks.CallbackList(
                callbacks, add_history=True, model=self, epochs=epochs, steps=loop.steps
            )
            self.stop_training = False
            hooks.on_train_begin()
            state, logs = self._training_state, None
            first = 0 if state is None else state.maybe_load_initial_epoch_from_ckpt(0, "train")
            for epoch in range(first, epochs):
                hooks.on_epoch_begin(epoch)
                logs = loop.run(hooks.on_train_batch_begin, hooks.on_train_batch_end)
                hooks.on_epoch_end(epoch, logs)
            hooks.on_train_end(logs)
            return self.history

        def evaluate(self, data, *, callbacks=None, verbose=0, return_dict):
            loop = _Loop(self, replicas, data, None, training=False)
            hooks = keras.callbacks.CallbackList(callbacks, model=self, epochs=1, steps=loop.steps)
            hooks.on_test_begin()
            logs = loop.run(hooks.on_test_batch_begin, hooks.on_test_batch_end)
            hooks.on_test_end(dict(logs))
            return logs

    return Sequential


class _Loop:
    def __init__(self, model, replicas, data, micro_batches, training):
        self._model, self._replicas, self._training = model, replicas, training
        self._per_execution = int(model._steps_per_execution.numpy())
        self._accumulated = model._accumulated if training else 1
        micro_batches = micro_batches or int(data.cardinality())
        self.steps = micro_batches // replicas
        if self.steps % self._per_execution:
            raise ValueError("the steps of a replica must be a multiple of steps_per_execution")
        if self._per_execution % self._accumulated:
            raise RuntimeError("steps_per_execution must be a multiple of the accumulation")
        pairs = itertools.islice(data.as_numpy_iterator(), micro_batches)
        # Micro batches are dealt to the replicas in turn.
        shape = (-1, self._per_execution, replicas)
        self._x, self._y = (np.reshape(each, shape + each[0].shape) for each in zip(*pairs))
        self._step = tf.function(self._step_on_each_replica, autograph=False)
        self._execute = tf.function(self._execution, autograph=False)

    def _step_on_each_replica(self, x, y):
        model, losses = self._model, []
        with tf.GradientTape() as tape:
            for replica in range(self._replicas):
                vars(ipu_keras_outfeed.tracing).update(replica=replica, replicas=self._replicas)
                predicted = model(x[replica], training=self._training)
                losses.append(model.compiled_loss(y[replica], predicted))
                model.compiled_metrics.update_state(y[replica], predicted)
            mean = tf.reduce_mean(losses)
        return tf.stack(losses), tape.gradient(mean, model.trainable_variables)

    def _execution(self, x, y):
        losses, gradients = [], []
        for step in range(self._per_execution):
            step_losses, step_gradients = self._step(x[step], y[step])
            losses.append(step_losses)
            gradients.append(step_gradients)
            if self._training and len(gradients) == self._accumulated:
                means = [tf.reduce_mean(each, axis=0) for each in zip(*gradients)]
                self._model.optimizer.apply_gradients(zip(means, self._model.trainable_variables))
                gradients = []
        return tf.stack(losses)

    def run(self, begin, end):
        """One epoch. Returns its last logs."""
        if self._model._is_asynchronous:
            return self._run_asynchronously(begin, end)
        losses = []
        for x, y in zip(self._x, self._y):
            begin(len(losses))
            losses.extend(self._execute(x, y).numpy())
            logs = {"loss": float(np.mean(losses, axis=0)[-1])}
            end(len(losses) - 1, dict(logs))
        return logs

    def _run_asynchronously(self, begin, end):
        # The device is as far ahead of the hooks as it can be.
        losses = np.concatenate([self._execute(x, y).numpy() for x, y in zip(self._x, self._y)])

        def poll():
            for step, replica in np.ndindex(*losses.shape):
                begin(step)
                logs = {"loss": float(losses[: step + 1, replica].mean())}
                end(step, dict(logs))
            return logs

        def busy(*arguments, **options):
            raise RuntimeError("a weight was read while the IPU was running")

        weights = self._model.weights
        for weight in weights:
            weight.value = weight.read_value = busy
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                return thread.submit(poll).result()
        finally:
            for weight in weights:
                del weight.value, weight.read_value
