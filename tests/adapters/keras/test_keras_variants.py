"""Runs the cases beside this file on each Keras, in a process of its own.

To run some directly: KERAS_BACKEND=jax pytest tests/adapters/keras/keras_state_cases.py
"""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
COMMON = ["keras_state_cases.py", "keras_checkpoint_cases.py", "keras_logging_cases.py"]

# Variant: the package, and its back end. Keras 2.6 cannot share an environment with the others.
if importlib.metadata.version("keras").startswith("2."):
    KERAS_2 = "keras-2"
    VARIANTS = {KERAS_2: ("keras", "tensorflow")}
else:
    KERAS_2 = "tf-keras"
    VARIANTS = {f"keras-3-{each}": ("keras", each) for each in ("jax", "tensorflow", "torch")}
    VARIANTS[KERAS_2] = ("tf_keras", "tensorflow")

pytestmark = pytest.mark.slow


def run(variant, *arguments, cwd):
    package, backend = VARIANTS[variant]
    environment = {**os.environ, "CKPTSTORE_TEST_KERAS": package, "KERAS_BACKEND": backend}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_cases(variant, files, cwd):
    options = ["-q", "-c", ROOT / "pyproject.toml", "-p", "no:cacheprovider"]
    run(variant, "-m", "pytest", *options, *(HERE / name for name in files), cwd=cwd)


@pytest.mark.parametrize("variant", VARIANTS)
def test_cases(variant, tmp_path):
    own = "keras_2_cases.py" if variant == KERAS_2 else "keras_3_cases.py"
    run_cases(variant, [*COMMON, own], tmp_path)


@pytest.mark.ipu
def test_ipu_cases(tmp_path):
    run_cases(KERAS_2, ["keras_ipu_cases.py"], tmp_path)


def test_the_example_is_interrupted_and_resumes(tmp_path):
    output = run(next(iter(VARIANTS)), ROOT / "examples" / "keras_fit.py", cwd=tmp_path)
    assert "resuming from step 48, with 3 epochs done" in output
    assert "tags: {'FINAL': 96}" in output


def test_importing_the_adapter_imports_no_framework(tmp_path):
    code = (
        "import sys, ckptstore.adapters.keras\n"
        "assert not {'keras', 'tf_keras', 'tensorflow', 'jax', 'torch'} & set(sys.modules)"
    )
    run(KERAS_2, "-c", code, cwd=tmp_path)
