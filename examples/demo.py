"""Saves a state, loads it, restores it in place, and shows what damage does. Needs only NumPy."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ckptstore


def make_state() -> dict:
    random = np.random.default_rng(0)
    embedding = random.random((32_000, 768), dtype=np.float32)
    layers = [{"weight": random.random((768, 3072), dtype=np.float32)} for _ in range(3)]
    return {
        "model": {"embedding": embedding, "layers": layers, "head": embedding},
        "betas": (0.9, 0.999),
        "step": 1200,
    }


def run(*arguments: object) -> None:
    print("\n$ ckptstore", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "ckptstore", *map(str, arguments)])


def main(path: Path) -> None:
    state = make_state()
    saved = ckptstore.save(path, state, metadata={"run": "demo"})
    print(f"Saved {saved.bytes / 1e6:.0f} MB durably in {saved.seconds:.2f} s")

    started = time.perf_counter()
    loaded = ckptstore.load(path)
    print(f"Loaded and verified it in {time.perf_counter() - started:.2f} s")
    assert np.array_equal(loaded["model"]["embedding"], state["model"]["embedding"])
    print("The head is still tied:", loaded["model"]["head"] is loaded["model"]["embedding"])

    with ckptstore.open(path) as checkpoint:
        print("One slice, read alone:", checkpoint.slice("model/embedding")[5, :3])
    run("inspect", path)

    print("\nFlipping one bit in a shard, then restoring:")
    with open(next(path.glob("*.safetensors")), "r+b") as shard:
        shard.seek(-1, 2)
        last = shard.read(1)[0]
        shard.seek(-1, 2)
        shard.write(bytes([last ^ 1]))
    try:
        ckptstore.restore(path, state)
    except ckptstore.CorruptCheckpointError as error:
        print(f"Refused, with the live state untouched: {error}")
    else:
        raise SystemExit("the damage went unnoticed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory) / "checkpoint")
