"""Whole scripts in processes of their own: under poprun, and the example."""

import os
import pathlib
import subprocess
import sys

import pytest
from doubles.poprun import poprun
from poptorch_runs import Run
from support import assert_same

import ckptstore

pytestmark = pytest.mark.slow

HERE = pathlib.Path(__file__).parent


def test_every_instance_downloads_and_one_writes(sdk_environment, tmp_path):
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import ckptstore, popdist
        from ckptstore.adapters.poptorch import Executable, download
        from poptorch_runs import Run

        run = Run(dropout=0.5)
        state = {**run.state, "executable": Executable(run.executor)}
        with ckptstore.Store(f"{sys.argv[2]}/{popdist.getInstanceIndex()}") as store:
            for step in (1, 2):
                run.train(step)
                values = download(state)
                if popdist.getInstanceIndex() == 0:
                    store.save_async(step, values)
    """
    outcomes = poprun(code, HERE, tmp_path, environment=sdk_environment)
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    assert os.listdir(tmp_path) == ["0"]
    resumed = Run(seed=1, dropout=0.5)
    result = ckptstore.Store(tmp_path / "0").restore(resumed.state, strict=False)
    assert (result.step, result.missing, result.unused) == (2, [], ["executable"])
    assert_same(resumed.train(3).weights(), Run(dropout=0.5).train(1, 2, 3).weights())


@pytest.mark.ipu
def test_the_example_resumes_exactly(sdk_environment, tmp_path):
    def example(directory, steps):
        script = HERE.parents[2] / "examples/poptorch_training.py"
        command = [sys.executable, script, tmp_path / directory, "--steps", str(steps)]
        return subprocess.check_output(command, env=sdk_environment, text=True).splitlines()

    example("broken", 20)
    resumed, unbroken = example("broken", 40), example("unbroken", 40)
    assert resumed == ["Resumed from step 20", *unbroken[2:]]
    assert resumed[-1].startswith("Loss on the CPU")
    stores = [ckptstore.Store(tmp_path / name) for name in ("broken", "unbroken")]
    assert_same(*(store.load(select=["model", "optimizer"]) for store in stores))
