import json
import subprocess
import sys

import pytest

from ckptstore._bench import contenders, worker
from ckptstore._cli.bench import _lines


@pytest.mark.slow
def test_the_benchmark_runs_every_contender_and_cleans_up(tmp_path):
    command = [sys.executable, "-m", "ckptstore", "bench", str(tmp_path), "--size", "0.01"]
    done = subprocess.run([*command, "--rounds", "1", "--json"], capture_output=True, check=True)
    report = json.loads(done.stdout)
    assert (set(report["results"]), report["failures"]) == (set(contenders.CONTENDERS), {})
    assert report["bytes"] == pytest.approx(1e7, rel=0.01)
    assert sum("ckptstore  " in line for line in _lines(report)) == 6
    assert not list(tmp_path.iterdir())
    assert done.stderr == b""


def test_a_load_of_wrong_data_fails_the_benchmark(tmp_path, monkeypatch):
    load = contenders.Ckptstore.load
    monkeypatch.setattr(
        contenders.Ckptstore, "load", lambda *a: {k: v + 1 for k, v in load(*a).items()}
    )
    with pytest.raises(SystemExit, match="other data"):
        worker.main("ckptstore", 1_000_000, tmp_path)
