"""Anchored tensors, tensor names and the compiled executable."""

import pickle

import numpy as np
import pytest
from doubles import link
from poptorch_runs import Run, batch, make_options
from support import assert_same, damage, run_python

import ckptstore
from ckptstore.adapters.poptorch import Anchors, Executable, load_executable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def saved_names(path, executor):
    ckptstore.save(path, Anchors(executor))
    with ckptstore.open(path) as checkpoint:
        return checkpoint["names"].tolist() if "names" in checkpoint else None


def prefixes_among(names, prefixes):
    return [prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)]


def anchored_run():
    options = make_options()
    options.anchorTensor("gradient", "Gradient___fc2.bias")
    options.anchorTensor("updated", "UpdatedVar___fc2.weight")
    return Run(options=options)


def sgd(optim, parameters):
    return optim.SGD(parameters, lr=0.01)


ALWAYS = ["input", "loss", "scaledLearningRate", "weightDecayScaleFactor"]


@pytest.mark.ipu
def test_t1_tensor_names_are_saved_once_the_model_has_been_called(path):
    run = Run(optimizer=sgd)
    with pytest.raises(AssertionError):
        run.executor.getTensorNames()
    with pytest.warns(UserWarning, match="not compiled"):
        assert saved_names(path, run.executor) is None
    names = saved_names(path, run.train(1).executor)
    assert all(any(layer in name for name in names) for layer in ("fc1", "fc2"))
    prefixes = [*ALWAYS, "Gradient___", "UpdatedVar__"]
    assert prefixes_among(names, prefixes) == prefixes


@pytest.mark.ipu
def test_t2_the_names_come_back_with_the_executable_without_a_run(tmp_path):
    run = Run(optimizer=sgd).train(1)
    ckptstore.save(tmp_path / "run", {"executable": Executable(run.executor, export_model=True)})
    run.executor.destroy()
    with pytest.warns(UserWarning, match="not compiled"):
        assert saved_names(tmp_path / "names", run.executor) is None
    loaded = load_executable(tmp_path / "run")
    assert prefixes_among(saved_names(tmp_path / "names", loaded), ALWAYS) == ALWAYS
    assert_same(dict(loaded.state_dict()), run.weights())


@pytest.mark.ipu
def test_t3_each_step_keeps_its_own_anchors(path):
    run = anchored_run()
    expected = {}
    with ckptstore.Store(path) as store:
        for step in (1, 2):
            run.train(step)
            store.save_async(step, {**run.state, "anchors": Anchors(run.executor)})
            expected[step] = run.executor.getAnchoredTensor("gradient").numpy().copy()
    with ckptstore.open(store.path(1)) as first, ckptstore.open(store.path(2)) as second:
        for name, shape in (("gradient", (10,)), ("updated", (10, 10))):
            one, two = (each[f"anchors/tensors/{name}"] for each in (first, second))
            assert one.shape == two.shape == shape and not np.array_equal(one, two)
        assert_same(first["anchors/tensors/gradient"], expected[1])
        assert_same(second["anchors/tensors/updated"], second["model/fc2.weight"])


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=pytest.mark.ipu), 2])
@pytest.mark.parametrize(
    "mode, period, per_replica", [("All", 3, 8), ("EveryN", 4, 2), ("Final", 1, 1), ("Sum", 1, 1)]
)
def test_t4_each_output_mode_is_saved_in_its_shape(path, mode, period, per_replica, replicas):
    import poptorch

    options = make_options().deviceIterations(8).replicationFactor(replicas)
    options.anchorTensor("it", "Gradient___fc2.weight", getattr(poptorch.OutputMode, mode), period)
    executor = Run(options=options).executor
    executor(batch(1, rows=16 * replicas))
    ckptstore.save(path, Anchors(executor))
    saved = ckptstore.load(path)["tensors"]["it"]
    assert saved.shape == (10 * per_replica * replicas, 10)
    assert saved.tolist() == executor.getAnchoredTensor("it").tolist()


@pytest.mark.ipu
def test_a_machine_with_no_sdk_reads_the_anchors(path):
    run = anchored_run().train(1)
    ckptstore.save(path, {**run.state, "anchors": Anchors(run.executor)})
    code = """
        import sys
        sys.modules.update(poptorch=None, torch=None)
        import ckptstore
        from ckptstore.adapters.poptorch import load_executable
        with ckptstore.open(sys.argv[1]) as ckpt:
            gradient, names = ckpt["anchors/tensors/gradient"], ckpt["anchors/names"]
        print(gradient.shape, "Gradient___fc2.bias" in names)
        try:
            load_executable(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    lines = run_python(code, path).stdout.splitlines()
    assert lines[0] == "(10,) True" and "needs PopTorch" in lines[1]


@pytest.mark.ipu
def test_a_save_before_the_first_step_keeps_the_rest_and_warns(path):
    run = anchored_run()
    state = {**run.state, "anchors": Anchors(run.executor), "executable": Executable(run.executor)}
    with pytest.warns(UserWarning) as warned:
        ckptstore.save(path, state)
    assert [str(each.message).partition(" saved")[0] for each in warned] == [
        *("anchors ['gradient', 'updated'] are not", "tensor names are not", "no executable is")
    ]
    assert_same(dict(ckptstore.load(path)["model"]), run.weights())
    with pytest.raises(ckptstore.MismatchError, match="there is no executable at 'executable'"):
        load_executable(path)


def with_records(run):
    return {**run.state, "anchors": Anchors(run.executor), "executable": Executable(run.executor)}


def test_a_restart_skips_compilation_and_resumes_exactly(path):
    unbroken = Run(dropout=0.5)
    state = with_records(unbroken)
    for step in (1, 2):
        unbroken.train(step)
        ckptstore.save(path, state)
    assert link.counts["export"] == 1
    resumed = Run(seed=1, dropout=0.5)
    ckptstore.restore(path, with_records(resumed))
    assert load_executable(path, resumed.executor) is resumed.executor
    assert_same(resumed.train(3).weights(), unbroken.train(3).weights())
    assert link.counts["compilation"] == 1


@pytest.mark.ipu
def test_only_the_explicit_call_unpickles(path, monkeypatch):
    ckptstore.save(path, with_records(Run().train(1)))
    run = Run()
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, lambda *_: pytest.fail("unpickled"))
    ckptstore.restore(path, with_records(run))
    assert ckptstore.verify(path).ok and ckptstore.load(path)["executable"].dtype == np.uint8
    assert not run.executor.isCompiled()
    with pytest.raises(pytest.fail.Exception):
        load_executable(path, run.executor)


@pytest.mark.ipu
def test_a_checkpoint_without_records_restores_strictly(path):
    ckptstore.save(path, Run().train(1).state)
    assert ckptstore.restore(path, with_records(Run())).missing == []


@pytest.mark.ipu
def test_a_damaged_executable_is_not_loaded(path):
    ckptstore.save(path, {"program": Executable(Run().train(1).executor)})
    damage(path)
    executor = Run().executor
    with pytest.raises(ckptstore.CorruptCheckpointError, match="program"):
        load_executable(path, executor, name="program")
    assert not executor.isCompiled()


def test_an_executable_that_cannot_be_used_is_explained(path, monkeypatch):
    run = Run().train(1)
    ckptstore.save(path, with_records(run))
    with pytest.raises(ValueError, match="already compiled"):
        load_executable(path, run.executor)
    with pytest.raises(ckptstore.MismatchError, match=r"has no model.*Build the executor"):
        load_executable(path)
    with pytest.raises(TypeError, match="trainingModel"):
        Executable(run.model)
    monkeypatch.setattr("poptorch.__version__", "3.3.0")
    with pytest.raises(ckptstore.MismatchError, match=r"version mismatch.*let it compile"):
        load_executable(path, Run().executor)
