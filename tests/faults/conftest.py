import functools
import multiprocessing

import pytest

from . import shim
from .processes import in_child


@pytest.fixture(scope="session")
def apart(tmp_path_factory):
    """Calls a function in a new process, which has the shim, and no framework's threads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(shim.build(tmp_path_factory.mktemp("shim"))), prepend=":")
        parent = multiprocessing.get_context("spawn").Pool(1, __import__, ["ckptstore"])
    with parent:
        yield lambda *call, **options: parent.apply(in_child, call, options)


@pytest.fixture
def in_memory(apart):
    """As `apart`, for the thousands of small saves that a disk would only slow down."""
    return functools.partial(apart, below="/dev/shm")
