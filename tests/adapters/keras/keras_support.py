"""The Keras that this process tests, and small models for it.

A process can have only one back end, so test_keras_variants.py runs the cases in one for each.
"""

import os

import numpy as np
import pytest

import ckptstore

VARIANT = os.environ.get("CKPTSTORE_TEST_KERAS", "keras")
if VARIANT == "tf_keras":
    import tf_keras as keras
else:
    import keras

    if keras.__version__.startswith("2."):
        from tensorflow import keras  # the same classes, under their public names

IS_KERAS_3 = hasattr(keras, "ops")
BACKEND = keras.backend.backend()
if not IS_KERAS_3:
    import tensorflow as tf

    CPU = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 4)

X = np.random.RandomState(0).normal(size=(24, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def mirrored(replicas):
    # The default, collective operations, allows a process only one number of replicas.
    devices = [f"CPU:{index}" for index in range(replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def network(optimizer="adam", width=4, seed=1, **options):
    """Only Keras 3 keeps the state of dropout's generator in the model."""
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(width, activation="tanh"),
            layers.BatchNormalization(),
            layers.Dropout(0.25 if IS_KERAS_3 else 0.0, seed=seed),
            layers.Dense(1),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **options)
    return model


def one_weight(value=0.0, kind=None):
    initializer = keras.initializers.Constant(value)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer)
    return (kind or keras.Sequential)([keras.Input((1,)), layer])


def line(**options):
    model = one_weight()
    model.compile(optimizer=keras.optimizers.SGD(0.01), loss="mse", **options)
    return model


def column(*values):
    return np.array(values, "float32").reshape(-1, 1)


def fit(model, *callbacks, epochs=1, **options):
    """Six batches an epoch, in a fixed order."""
    inputs = X[:, :1] if model.built and len(model.weights) == 1 else X
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, **options}
    return model.fit(inputs, Y, epochs=epochs, callbacks=list(callbacks), **options)


def assert_same_weights(found, expected, tolerance=0.0):
    assert len(found.get_weights()) == len(expected.get_weights()) > 0
    for a, b in zip(found.get_weights(), expected.get_weights()):
        np.testing.assert_allclose(a.astype(float), b.astype(float), 0, tolerance, False)


def tensors_in(path):
    with ckptstore.open(path) as checkpoint:
        return {name: np.array(checkpoint[name]) for name in checkpoint}


def positions(directory):
    """For each step in a store, its epochs done and its batches into the next."""
    store = ckptstore.Store(directory)
    found = {}
    for step in store.steps():
        with ckptstore.open(store.path(step)) as checkpoint:
            found[step] = checkpoint.metadata["epoch"], checkpoint.metadata["batch"]
    return found


class Interrupted(Exception):
    pass


class InterruptAt(keras.callbacks.Callback):
    """Raises as a batch begins, or with `gently` stops training after it."""

    def __init__(self, epoch, batch=0, gently=False):
        super().__init__()
        self._place, self._gently = (epoch, batch), gently

    def on_epoch_begin(self, epoch, logs=None):
        self._epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self._epoch, batch) == self._place:
            if not self._gently:
                raise Interrupted
            self.model.stop_training = True


def fit_until(epoch, batch, model, callback, *others, **options):
    with pytest.raises(Interrupted):
        fit(model, *others, callback, InterruptAt(epoch, batch), **options)


def logged(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "logging_callback"]
