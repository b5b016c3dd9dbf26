"""Sessions at URLs."""

import sys

import pytest
from popxl_programs import make_session, trained, values_of
from support import assert_same

from ckptstore.adapters.popxl import load_checkpoint, save_checkpoint

OPTIONS = {"storage_options": {"single_writer": True}}


@pytest.mark.skipif(sys.version_info < (3, 9), reason="the SDK's stack has no fsspec")
def test_both_layouts_load_from_a_url_and_ours_is_saved_there(tmp_path):
    save_checkpoint(trained(), f"local://{tmp_path}/ours", **OPTIONS)
    trained().save_checkpoint(str(tmp_path / "theirs"))
    for name in ("ours", "theirs"):
        session = make_session(seed=1)
        load_checkpoint(session, f"local://{tmp_path}/{name}", **OPTIONS)
        assert_same(values_of(session), values_of(trained()))
    with pytest.raises(ValueError, match='Use layout="ckptstore"'):
        save_checkpoint(trained(), f"local://{tmp_path}/new", layout="task_session", **OPTIONS)
