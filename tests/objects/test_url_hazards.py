import errno

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import ckptstore
from ckptstore._urls.address import Address


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}"


def test_a_foreign_file_that_is_replaced_while_open_is_not_mixed(url, path):
    def publish(value):
        ckptstore.save(path, {name: np.full(1 << 20, value) for name in "ab"})
        ckptstore.convert(path, f"{url}/model.safetensors", force=True)

    publish(1)
    with ckptstore.open(f"{url}/model.safetensors") as opened:
        assert opened["a"][0] == 1
        publish(2)
        with pytest.raises(ckptstore.StorageError, match="replaced"):
            opened["b"]


def test_a_server_s_io_error_is_not_taken_for_damage(url, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.EIO, "the server is away")

    store = ckptstore.Store(url)
    store.save(1, np.ones(3))
    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail)
    with pytest.raises(ckptstore.StorageError, match="the server is away"):
        store.load()


def test_a_password_is_hidden_even_if_the_user_s_name_has_an_at_sign():
    assert "secret" not in Address.parse("sftp://me@example.com:secret@localhost/run").url
