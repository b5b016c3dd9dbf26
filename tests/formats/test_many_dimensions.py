"""NumPy 2 and safetensors write tensors of more dimensions than our own format holds."""

import numpy as np
import pytest
import safetensors.numpy
from support import assert_same

import ckptstore

NAME = "layers.dense.vars.0"
DEEP = np.arange(6, dtype="f4").reshape(2, *[1] * 62, 3)
SAVERS = {
    "a.npz": lambda state, file: np.savez(file, **state),
    "a.safetensors": safetensors.numpy.save_file,
}


@pytest.mark.parametrize("name", SAVERS)
def test_all_that_numpy_allows_are_read(tmp_path, name):
    SAVERS[name]({NAME: DEEP}, tmp_path / name)
    assert_same(ckptstore.load(tmp_path / name), {NAME: DEEP})
    with ckptstore.open(tmp_path / name) as opened:
        assert_same(opened.slice(NAME)[1, ..., 1:], DEEP[1, ..., 1:].copy())


def test_formats_that_hold_fewer_name_the_tensor(tmp_path, path):
    np.savez(tmp_path / "a.npz", **{NAME: DEEP})
    with pytest.raises(ckptstore.UnsupportedStateError, match=f"{NAME}.*32 dimensions"):
        ckptstore.convert(tmp_path / "a.npz", path)
    with pytest.warns(UserWarning, match=f"{NAME}.*32 dimensions"):
        ckptstore.convert(tmp_path / "a.npz", tmp_path / "a.weights.h5")
