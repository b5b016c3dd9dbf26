"""Another process replaces a foreign file while it is read. Two versions must never mix."""

import errno
import itertools
import os
import shutil
import uuid

import fsspec
import numpy as np
import pytest

import ckptstore
from ckptstore import _core

pytestmark = pytest.mark.filterwarnings("ignore:left out of")

OUTPUTS = {
    "safetensors": ("out.safetensors", {}),
    "torch": ("out.pt", {}),
    "npz": ("out.npz", {}),
    "keras": ("out.weights.h5", {}),
    "msgpack": ("out.msgpack", {}),
    "hub": ("out", {"to": "safetensors", "shard_size": 1}),
    "popxl": ("out", {"to": "popxl"}),
    "orbax": ("out", {"to": "orbax"}),
}
LENGTH = 20_000  # more than opening a URL fetches


def written(place, format, source, value, lengths):
    arrays = {str(i): np.full(length, value + i, "i4") for i, length in enumerate(lengths)}
    ckptstore.save(source, {"layers": {"dense": {"vars": arrays}}})
    name, options = OUTPUTS[format]
    ckptstore.convert(source, f"{place}/{name}", **options)
    return f"{place}/{name}"


def summary(path):
    with ckptstore.open(path) as opened:
        arrays = [opened[name] for name in sorted(opened)]
    return [(array.size, array.min(), array.max()) for array in arrays]


def replace(new, old):
    if old.startswith("memory://"):
        memory = fsspec.filesystem("memory")
        for file in memory.find(new):
            memory.cp_file(file, file.replace("/new/", "/old/"))
    else:
        if os.path.isdir(old):
            shutil.rmtree(old)
        os.replace(new, old)


def before_an_open(patch, number, action):
    """Python opens files, and so does the core. Returns a list that tells whether it acted."""
    calls, acted, open_file = itertools.count(), [], _core.ReadableFile

    def opening():
        if next(calls) == number:
            acted.append(action())

    class Files(_core.PlainFiles):
        def add(self, *arguments):
            opening()
            super().add(*arguments)

    patch.setattr(_core, "PlainFiles", Files)
    patch.setattr(_core, "ReadableFile", lambda *arguments: opening() or open_file(*arguments))
    return acted


@pytest.fixture(params=["path", "memory"])
def root(request, tmp_path):
    if request.param == "path":
        yield tmp_path
    else:
        url = f"memory://{uuid.uuid4().hex}"
        yield url
        fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("format", [each for each in OUTPUTS if each != "orbax"])
def test_a_replacement_before_any_open_gives_one_version_or_says_so(
    monkeypatch, path, root, format
):
    lengths = [LENGTH, LENGTH + 16]
    for number in itertools.count():
        old = written(f"{root}/{number}/old", format, path, 1, lengths)
        new = written(f"{root}/{number}/new", format, path, 7, lengths[::-1])
        versions = summary(old), summary(new)
        with monkeypatch.context() as patch:
            acted = before_an_open(patch, number, lambda: replace(new, old))  # noqa: B023
            try:
                assert summary(old) in versions
            except ckptstore.StorageError as error:
                assert error.errno == errno.ESTALE
                assert format == "popxl" or root != path.parent  # the rest are held open
        if not acted:
            break
    assert number > 0


def test_a_file_that_is_held_open_stays_as_it_was(tmp_path, path):
    old = written(tmp_path / "old", "safetensors", path, 1, [3])
    with ckptstore.open(old) as opened:
        replace(written(tmp_path / "new", "safetensors", path, 7, [3]), old)
        assert [array.tolist() for array in opened.values()] == [[1, 1, 1]]
        assert opened.step is None


@pytest.mark.parametrize("format, count", [("hub", 65), ("popxl", 2), ("orbax", 2)])
def test_files_that_are_not_held_open_are_not_read_once_replaced(tmp_path, path, format, count):
    old = written(tmp_path / "old", format, path, 0, [3] * count)
    with ckptstore.open(old) as opened:
        replace(written(tmp_path / "new", format, path, 100, [3] * count), old)
        with pytest.raises(ckptstore.StorageError, match=f"{old}.*replaced while"):
            for name in opened:
                assert opened[name].max() < 100
