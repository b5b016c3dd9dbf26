import pytest
from golden_states import GOLDEN, METADATA, v1_arrays, v1_values
from support import assert_same

import ckptstore


@pytest.mark.parametrize(("name", "state"), [("values", v1_values), ("arrays", v1_arrays)])
def test_version_1_loads(name, state):
    assert ckptstore.verify(GOLDEN / "v1" / name).ok
    assert_same(ckptstore.load(GOLDEN / "v1" / name), state())
    assert_same(ckptstore.restore(GOLDEN / "v1" / name, state()).state, state())


def test_version_1_keeps_its_names_and_metadata():
    with ckptstore.open(GOLDEN / "v1/values") as opened:
        assert opened.metadata == METADATA
        names = {name[5:] for name in opened if name.startswith("keys/")}
    assert names == {"0#int", "0", "a%2Fb%25%23", "#empty", "(1,x)", "None"}


def test_a_version_1_store_keeps_its_steps_metrics_and_marks():
    store = ckptstore.Store(GOLDEN / "v1/store")
    assert (store.steps(), store.best_step(), store.tags()) == ([1, 2, 3], 2, {"FINAL": 2})
    assert store.metrics(3) == {"accuracy": 0.5, "loss": float("inf")}
    assert store.load() == {"step": 3}
    assert ckptstore.Store(GOLDEN / "v1/store", keep_last=1).prune(dry_run=True) == []


def test_version_1_frameworks_load_as_numpy():
    loaded = ckptstore.load(GOLDEN / "v1/frameworks", framework="numpy")
    assert loaded["torch"].tobytes() == b"\x80\x3f\x00\x40"
    assert loaded["symbols"] == ["float16", "cpu", (2, 3)]
    assert loaded["key"].tolist() == [0, 7]
    assert loaded["pytree"]["w"].tolist() == loaded["tensorflow"].tolist() == [1, 2]
