"""A Keras `fit` that fails part of the way, and carries on when it is run again.

Runs on Keras 3 with any back end, and on Keras 2.6: python examples/keras_fit.py
"""

import logging
import tempfile

import keras
import numpy as np

import ckptstore
from ckptstore.adapters.keras import CheckpointCallback, LoggingCallback

X = np.random.RandomState(0).normal(size=(640, 8)).astype("float32")
Y = np.sin(X[:, :1]) + X[:, 1:2]


class PowerCut(Exception):
    pass


def cut_the_power(epoch, logs):
    if epoch == 3:
        raise PowerCut


def new_model():
    model = keras.Sequential(
        [keras.Input((8,)), keras.layers.Dense(32, activation="relu"), keras.layers.Dense(1)]
    )
    model.compile(optimizer="adam", loss="mse", steps_per_execution=4)
    return model


def train(directory, *other_callbacks):
    """The same call starts a run and resumes it."""
    checkpoints = CheckpointCallback(directory, keep_last=2, keep_best=1, monitor="val_loss")
    new_model().fit(
        X,
        Y,
        epochs=6,
        validation_split=0.2,
        callbacks=[*other_callbacks, LoggingCallback(16), checkpoints],
        verbose=0,
    )


def main():
    logger = logging.getLogger("logging_callback")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)

    with tempfile.TemporaryDirectory() as directory:
        try:
            train(directory, keras.callbacks.LambdaCallback(on_epoch_end=cut_the_power))
        except PowerCut:
            logger.info("the power failed in the fourth epoch")
        train(directory)

        store = ckptstore.Store(directory)
        print(f"steps: {store.steps()}, tags: {store.tags()}")
        model = new_model()
        best = store.restore(model, store.best_step())
        print(f"the best is step {best.step}, with val_loss {best.metrics['val_loss']:.3f}")


if __name__ == "__main__":
    main()
