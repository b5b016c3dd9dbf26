"""What only Keras 3 has."""

import numpy as np
import pytest
from keras_support import (
    BACKEND,
    X,
    Y,
    assert_same_weights,
    fit,
    keras,
    line,
    network,
    one_weight,
    positions,
    tensors_in,
)

import ckptstore
from ckptstore.adapters.keras import (
    CheckpointCallback,
    PortableOutfeedQueue,
    wrap_loss_in_enqueuer,
)


def test_a_save_in_the_middle_of_fit_has_the_current_weights(path):
    class Save(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            ckptstore.save(path, model)  # not self.model, which would sync JAX's state itself

    model = line()
    fit(model, Save())
    saved = tensors_in(path)
    assert saved["optimizer/iterations"] == 6
    np.testing.assert_array_equal(saved["weights/dense.kernel"], model.get_weights()[0])


def test_asynchronous_dispatch_saves_the_same_steps(path):
    # Keras ends batches on other threads if it is given one callback, and not a list.
    callback = CheckpointCallback(path, every_n_steps=4)
    line().fit(X[:, :1], Y, batch_size=4, epochs=2, callbacks=callback, verbose=0)
    assert positions(path) == {4: (0, 4), 8: (1, 2), 12: (2, 0)}
    for step in (4, 8, 12):
        assert tensors_in(ckptstore.Store(path).path(step))["optimizer/iterations"] == step


def test_final_has_the_averaged_weights(path):
    model = one_weight()
    model.compile(optimizer=keras.optimizers.SGD(use_ema=True), loss="mse")
    fit(model, CheckpointCallback(path))
    saved = tensors_in(ckptstore.Store(path).path("FINAL"))
    np.testing.assert_array_equal(saved["weights/dense.kernel"], model.get_weights()[0])


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_counters_and_seeds_of_another_back_end_are_taken(path, dtype):
    ckptstore.save(path, network(seed=None))
    state = ckptstore.load(path, framework="numpy")
    state["optimizer"]["iterations"] = np.array(5, dtype)
    state["seeds"]["dropout.seed_generator"] = np.array([3, 4], dtype)
    if state.pop("torch_generators", None) is None:
        state["torch_generators"] = [np.zeros(8, "uint8")]
    ckptstore.save(path, state)
    model = network(seed=None)
    ckptstore.restore(path, model)
    assert model.optimizer.iterations.numpy() == 5
    assert model.layers[2].seed_generator.state.numpy().tolist() == [3, 4]


def test_bfloat16_weights_and_slots(path):
    def make():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype="bfloat16")])
        model.compile(optimizer="adam", loss="mse")
        return model

    saved, restored = make(), make()
    saved.optimizer.build(saved.trainable_variables)
    saved.optimizer.variables[-1].assign(np.full(2, 3.0))
    ckptstore.save(path, saved)
    ckptstore.restore(path, restored)
    assert_same_weights(restored, saved)
    assert restored.optimizer.variables[-1].numpy().tolist() == [3.0, 3.0]


if BACKEND == "torch":

    def test_a_wrapped_torch_module_keeps_its_buffers(path):
        import torch

        saved, restored = (
            keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3)) for _ in range(2)
        )
        saved.module(torch.from_numpy(X))
        ckptstore.save(path, saved)
        ckptstore.restore(path, restored)
        assert restored.module.running_mean.any()
        assert torch.equal(restored.module.running_mean, saved.module.running_mean)


if BACKEND == "tensorflow":

    def test_the_portable_queue_says_that_xla_cannot_feed_it():
        model = one_weight()
        loss = wrap_loss_in_enqueuer(keras.losses.MeanSquaredError, PortableOutfeedQueue())()
        model.compile(optimizer="sgd", loss=loss, jit_compile=True)
        with pytest.raises(ValueError, match="jit_compile=False"):
            fit(model)
