"""Models, optimizers and variables, passed straight to save and restore."""

import numpy as np
import pytest
from keras_support import IS_KERAS_3, X, assert_same_weights, fit, keras, network, tensors_in
from support import damage

import ckptstore


class Block(keras.layers.Layer):
    def __init__(self, scale_name="scale"):
        super().__init__()
        self.scale = self.add_weight(name=scale_name, shape=(), initializer="ones")
        self.offset = self.add_weight(shape=(), initializer="zeros")
        self.inner = keras.layers.Dense(3)
        self.stack = [keras.layers.Dense(3, use_bias=False) for _ in range(2)]
        self.last = keras.layers.Dense(1, use_bias=False, name=f"{self.name}_out")

    def call(self, x):
        return self.last(self.stack[1](self.stack[0](self.inner(x)))) * self.scale + self.offset


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__()
        self.body = Block(**options)

    def call(self, x):
        return self.body(x)


def called(model):
    model(X)
    return model


def assert_saved_alike(a, b, directory):
    ckptstore.save(directory / "a", a)
    ckptstore.save(directory / "b", b)
    np.testing.assert_equal(tensors_in(directory / "a"), tensors_in(directory / "b"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint after one epoch, and the model after two."""
    path = tmp_path_factory.mktemp("trained") / "checkpoint"
    model = network(keras.optimizers.Adam(0.05))
    fit(model)
    ckptstore.save(path, {"model": model})
    fit(model)
    return path, model


def test_a_new_model_and_optimizer_carry_on_exactly(trained):
    path, unbroken = trained
    model = network(keras.optimizers.Adam(0.5))
    ckptstore.restore(path, {"model": model})
    fit(model)
    assert_same_weights(model, unbroken)


def test_names_follow_the_structure_and_not_the_process(path):
    for _ in range(2):
        ckptstore.save(path, called(Subclassed()))
        assert set(tensors_in(path)) == {
            "weights/body.scale",
            "weights/body.offset",
            "weights/body.inner.kernel",
            "weights/body.inner.bias",
            "weights/body.dense.kernel",
            "weights/body.dense_1.kernel",
            "weights/body.block_out.kernel",
        }


def test_two_copies_of_a_model_with_nested_and_shared_layers_fit_each_other(path):
    def make():
        layers = keras.layers
        inputs = keras.Input((2, 3))
        zeros = {"kernel_initializer": "zeros"}  # JAX compiles a random one for each shape
        shared = layers.Dense(3, name="shared", **zeros)
        recurrent = layers.GRU(2, return_sequences=True, recurrent_initializer="zeros", **zeros)
        x = layers.Bidirectional(recurrent)(shared(shared(inputs)))
        x = layers.MultiHeadAttention(1, 2, **zeros)(x, x)
        nested = keras.Sequential([layers.Conv1D(1, 1, **zeros), layers.PReLU()])
        return keras.Model(inputs, nested(x))

    first, second = make(), make()
    first.set_weights([each + number for number, each in enumerate(first.get_weights(), 1)])
    ckptstore.save(path, first)
    ckptstore.restore(path, second)
    assert_same_weights(second, first)
    assert sum(name.startswith("weights/") for name in tensors_in(path)) == len(first.weights)
    assert "weights/shared.kernel" in tensors_in(path)


def test_freezing_a_layer_changes_no_name(path):
    model, frozen = network(None), network(None)
    frozen.layers[0].trainable = False
    ckptstore.save(path, model)
    ckptstore.restore(path, frozen)
    assert_same_weights(frozen, model)


def test_an_unbuilt_model_is_refused_with_the_names_it_lacks(path):
    ckptstore.save(path, called(Subclassed()))
    with pytest.raises(ckptstore.MismatchError, match=r"not built.*body\.inner\.kernel"):
        ckptstore.restore(path, Subclassed())
    with pytest.raises(ckptstore.UnsupportedStateError, match="not built"):
        ckptstore.save(path, keras.Sequential([keras.layers.Dense(1)]))


def test_a_renamed_variable_is_an_error_unless_asked_for(path):
    saved, renamed = called(Subclassed()), called(Subclassed(scale_name="gain"))
    ckptstore.save(path, saved)
    with pytest.raises(ckptstore.MismatchError, match=r"(?s)Missing.*body\.gain.*Unused.*\.scale"):
        ckptstore.restore(path, renamed)
    result = ckptstore.restore(path, renamed, strict=False)
    assert (result.missing, result.unused) == (["weights/body.gain"], ["weights/body.scale"])
    assert_same_weights(renamed.body.inner, saved.body.inner)


def test_a_different_model_is_left_untouched(trained, tmp_path):
    model = network(width=5)
    ckptstore.save(tmp_path / "before", model)
    with pytest.raises(ckptstore.MismatchError, match=r"model/weights/dense\.kernel"):
        ckptstore.restore(trained[0], {"model": model})
    ckptstore.save(tmp_path / "after", model)
    np.testing.assert_equal(tensors_in(tmp_path / "after"), tensors_in(tmp_path / "before"))


def test_damage_leaves_the_model_untouched(path):
    ckptstore.save(path, network())
    damage(path)
    model = network()
    before = model.get_weights()
    with pytest.raises(ckptstore.CorruptCheckpointError):
        ckptstore.restore(path, model)
    np.testing.assert_equal(model.get_weights(), before)


def test_another_optimizer_is_a_mismatch(trained):
    with pytest.raises(ckptstore.MismatchError, match="model/optimizer/"):
        ckptstore.restore(trained[0], {"model": network("rmsprop")})


def test_an_uncompiled_model_takes_the_weights_on_request(trained):
    model = network(None)
    result = ckptstore.restore(trained[0], {"model": model}, strict=False)
    assert result.unused and all(name.startswith("model/optimizer/") for name in result.unused)
    kernel = tensors_in(trained[0])["model/weights/dense.kernel"]
    np.testing.assert_array_equal(model.get_weights()[0], kernel)


def test_going_back_to_before_the_first_step_resets_the_optimizer(path):
    model = network(keras.optimizers.Adagrad(0.1))  # whose slots do not start at zero
    ckptstore.save(path, model)
    fit(model)
    first = model.get_weights()
    ckptstore.restore(path, model)
    fit(model)
    np.testing.assert_equal(model.get_weights(), first)


class Unserializable(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01


def scaled():
    wrapper = keras.optimizers if IS_KERAS_3 else keras.mixed_precision
    return wrapper.LossScaleOptimizer(keras.optimizers.Adam())


def build(optimizer, model):
    method = optimizer.build if hasattr(optimizer, "build") else optimizer._create_all_weights
    method(model.trainable_variables)


def scramble(optimizer):
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    for number, variable in enumerate(variables, 1):
        variable.assign(variable * 0 + number)
    return len(variables)


@pytest.mark.parametrize(
    "make",
    [
        *(getattr(keras.optimizers, name) for name in ("Nadam", "RMSprop", "Ftrl")),
        lambda: keras.optimizers.SGD(momentum=0.9),
        lambda: keras.optimizers.Adam(Unserializable(), amsgrad=True),
        scaled,
    ],
    ids=["nadam", "rmsprop", "ftrl", "momentum", "custom schedule", "loss scale"],
)
def test_every_variable_of_an_optimizer_comes_back(make, path, tmp_path):
    saved, restored = network(make()), network(make())
    build(saved.optimizer, saved)
    count = scramble(saved.optimizer)
    ckptstore.save(path, saved)
    stored = {value.flat[0] for name, value in tensors_in(path).items() if "optimizer/" in name}
    assert stored >= set(range(1, count + 1))
    ckptstore.restore(path, restored)
    assert_saved_alike(restored, saved, tmp_path)


def test_an_optimizer_of_only_some_weights_is_built_for_those(path, tmp_path):
    saved, restored = network(), network()
    build(saved.optimizer, saved.layers[0])
    scramble(saved.optimizer)
    ckptstore.save(path, saved)
    ckptstore.restore(path, restored)
    assert_saved_alike(restored, saved, tmp_path)


def test_a_layer_unfrozen_since_is_a_mismatch_in_the_optimizer(path):
    saved = network()
    saved.layers[0].trainable = False
    build(saved.optimizer, saved)
    ckptstore.save(path, saved)
    with pytest.raises(ckptstore.MismatchError, match=r"(?s)Missing.*optimizer/\w+\.dense\.kernel"):
        ckptstore.restore(path, network())


def test_a_model_carries_its_further_optimizers(path, tmp_path):
    saved, restored = called(Subclassed()), called(Subclassed())
    for model in (saved, restored):
        model.critic_optimizer = keras.optimizers.Adam()
    build(saved.critic_optimizer, saved.body.inner)
    scramble(saved.critic_optimizer)
    ckptstore.save(path, saved)
    assert any(name.startswith("critic_optimizer/") for name in tensors_in(path))
    ckptstore.restore(path, restored)
    assert_saved_alike(restored, saved, tmp_path)


def test_an_optimizer_and_a_variable_on_their_own(path, tmp_path):
    def make():
        model = network(None)
        return model, {"optimizer": keras.optimizers.Adam(), "kernel": model.weights[0]}

    (model, saved), (other, restored) = make(), make()
    build(saved["optimizer"], model)
    scramble(saved["optimizer"])
    ckptstore.save(path, saved)
    with pytest.raises(ckptstore.MismatchError, match=r"optimizer\.build"):
        ckptstore.restore(path, restored)
    build(restored["optimizer"], other)
    ckptstore.restore(path, restored)
    np.testing.assert_array_equal(other.get_weights()[0], model.get_weights()[0])
    assert_saved_alike(restored, saved, tmp_path)
