import json
import os

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import assert_same, shards_of

import ckptstore

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
DTYPES = [torch.bool, torch.int8, torch.uint16, torch.bfloat16, torch.float64, torch.float8_e4m3fn]


def by_name(state):
    return dict(sorted(state.items()))


def tiny_gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


@pytest.fixture
def folder(tmp_path):
    model = tiny_gpt2()
    model.save_pretrained(tmp_path / "hub", max_shard_size=4000)
    assert len(shards_of(tmp_path / "hub")) > 2
    return tmp_path / "hub", model


def test_both_directions_with_the_library(tmp_path, path):
    state = {str(dtype): torch.arange(1, 4).to(dtype) for dtype in DTYPES}
    state.update(
        large=torch.randn(1500, 1001),
        scalar=torch.tensor(1.5),
        empty=torch.ones(0, 2),
        pairs=torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    )
    safetensors.torch.save_file(state, path, {"by": "them"})
    assert_same(by_name(ckptstore.load(path, framework="torch")), by_name(state))
    with ckptstore.open(path) as opened:
        assert opened.metadata == {"by": "them"}
        assert_same(opened.slice("large")[700:, 5], state["large"][700:, 5].numpy())
    ckptstore.convert(path, tmp_path / "ours.safetensors")
    assert_same(by_name(safetensors.torch.load_file(tmp_path / "ours.safetensors")), by_name(state))


def test_a_sharded_folder_restores_into_a_model_with_tied_weights(folder):
    directory, model = folder
    for path in (directory, directory / "model.safetensors.index.json"):
        target = tiny_gpt2()
        ckptstore.restore(path, target)
        assert_same(target.state_dict(), model.state_dict())


def test_we_write_a_sharded_folder_that_from_pretrained_takes(tmp_path, folder):
    directory, model = folder
    ckptstore.convert(directory, tmp_path / "out", to="safetensors", shard_size=9000)
    assert len(shards_of(tmp_path / "out")) > 1
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.slow
def test_a_real_folder_goes_through_ckptstore_and_back_bit_for_bit(tmp_path, path):
    wanted = ["config.json", "generation_config.json", "model.safetensors"]
    original = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=wanted)
    ckptstore.convert(original, path)
    assert ckptstore.convert(path, tmp_path / "out", to="safetensors").omitted == {}
    models = map(transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "out", original))
    assert_same(*(model.state_dict() for model in models))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_an_editor_saves_it(folder, encoding):
    index = folder[0] / "model.safetensors.index.json"
    expected = ckptstore.load(index)
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    assert_same(ckptstore.load(index), expected)


def point_outside(directory):
    index = {"weight_map": {"w": "../other.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda d: shards_of(d)[1].unlink(), r"00002-of.*missing"),
        (lambda d: shards_of(d)[1].write_text(LFS_POINTER), r"00002-of.*git lfs pull"),
        (lambda d: os.truncate(shards_of(d)[1], shards_of(d)[1].stat().st_size - 1), "truncated"),
        (lambda d: os.truncate(shards_of(d)[1], 20), "truncated within its header"),
        (lambda d: os.truncate(shards_of(d)[1], 0), "empty"),
        (lambda d: (d / "model.safetensors.index.json").unlink(), "no index that joins them"),
        (lambda d: (d / "model.safetensors.index.json").write_text("{}"), "lists no tensors"),
        (point_outside, "no shard in its folder"),
    ],
    ids=range(8),
)
def test_an_incomplete_folder_is_an_error(folder, harm, message):
    harm(folder[0])
    with pytest.raises(ckptstore.CheckpointError, match=message):
        ckptstore.load(folder[0])


def test_a_git_lfs_pointer_and_a_web_page_are_named(path):
    path.write_text(LFS_POINTER)
    with pytest.raises(ckptstore.CorruptCheckpointError, match="Git LFS pointer"):
        ckptstore.load(path)
    path.write_text("<!DOCTYPE html><title>Not found</title>")
    with pytest.raises(ckptstore.CheckpointNotFoundError, match="DOCTYPE"):
        ckptstore.load(path)


def test_our_own_shards_never_pass_for_a_folder_of_safetensors(path):
    ckptstore.save(path, {"w": np.ones(1)})
    (path / "manifest.json").unlink()
    with pytest.raises(ckptstore.CheckpointNotFoundError, match=r"no manifest\.json"):
        ckptstore.load(path)
    assert ckptstore.load(shards_of(path)[0])["w"] == 1
