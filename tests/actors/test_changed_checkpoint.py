"""When a checkpoint's files change under an engine, its requests get the same tokens or an error."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors_engine import ConfigError, SamplingParams
from actors_engine.actors.workers import supervisor
from actors_engine.gpu import loading
from actors_engine.protocol import messages as m
from actors_engine.protocol.marks import Mark
from support import tiny
from support.cluster import lender, routed
from support.local import complete, local_runtime, random_prompt

JOB = random_prompt(20), SamplingParams(max_tokens=8, logprobs=1, ignore_eos=True)
GPT2 = {"vocab_size": tiny.VOCAB, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64, "eos_token_id": tiny.END}


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.fixture(autouse=True)
def quick_restarts(monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_DELAY", 0)


def flip_one_bit(folder):
    """Far from the start, the middle and the end of a matrix, where a sample would look."""
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        if (matrix := tensors.get("model.layers.0.mlp.up_proj.weight")) is not None:
            matrix.view(torch.int16).view(-1)[matrix.numel() // 4] ^= 1
            save_file(tensors, shard)


def save_again(folder):
    for shard in folder.glob("*.safetensors"):
        save_file({name: tensor.clone() for name, tensor in load_file(shard).items()}, shard, {"saved": "again"})


async def outputs_around_a_kill(runtime, change):
    async with runtime.open():
        (before,) = await complete(runtime, [JOB])
        change()
        runtime.runner.ranks[0].kill()
        (after,) = await complete(runtime, [JOB])
    assert runtime.system.marks[Mark.RUNNER_DIED]
    return before.outputs[0], after.outputs[0]


@pytest.mark.parametrize("changed", ["model", "model on two ranks", "drafter"])
async def test_a_replacement_never_serves_other_weights(checkpoint, model, changed):
    if changed == "drafter":
        drafter = {"decoding_type": "DraftTarget", "speculative_model": model}
        runtime = local_runtime(checkpoint(), killable=True, speculative_config=drafter)
    else:
        runtime = local_runtime(model, killable=True, pipeline_parallel_size=1 + (changed != "model"))
    _, after = await outputs_around_a_kill(runtime, lambda: flip_one_bit(model))
    assert (after.finish_reason, after.token_ids) == ("error", [])
    assert "the checkpoint's files have changed" in after.stop_reason


async def test_nor_another_config_of_a_model_that_transformers_loads(tmp_path):
    def change():
        config = tmp_path / "config.json"
        config.write_text(config.read_text().replace("gelu_new", "relu"))

    tiny.save_random("gpt2", GPT2, tmp_path)
    _, after = await outputs_around_a_kill(local_runtime(tmp_path, killable=True), change)
    assert "the checkpoint's files have changed" in after.stop_reason


async def test_the_same_weights_in_new_files_are_served(model):
    before, after = await outputs_around_a_kill(local_runtime(model, killable=True), lambda: save_again(model))
    assert after == before


async def test_nor_does_a_replacement_round_differently(checkpoint, monkeypatch):
    def change():
        original = loading.load_kernels
        monkeypatch.setattr(loading, "load_kernels", lambda _, *rest: original("reference", *rest))

    _, after = await outputs_around_a_kill(local_runtime(checkpoint(), killable=True, kernels="cpu"), change)
    assert "it would compute with reference" in after.stop_reason


@pytest.mark.parametrize(("family", "kernels"), [("llama", "cpu"), ("llama", "reference"), ("gpt2", "cpu")])
async def test_a_runner_holds_its_own_copy_of_files_that_are_overwritten_in_place(tmp_path, family, kernels):
    tiny.save_random(family, GPT2 if family == "gpt2" else tiny.SHAPE, tmp_path)
    for shard in tmp_path.glob("*.safetensors"):  # so that no conversion makes a copy by the way
        save_file({name: tensor.float() for name, tensor in load_file(shard).items()}, shard, {"format": "pt"})
    runtime = local_runtime(tmp_path, kernels=kernels, dtype="float32", kv_cache_config={"enable_block_reuse": False})
    async with runtime.open():
        (before,) = await complete(runtime, [JOB])
        for shard in tmp_path.glob("*.safetensors"):
            with shard.open("r+b") as file:
                file.write(bytes(shard.stat().st_size))
        (after,) = await complete(runtime, [JOB])
    assert after.outputs == before.outputs


async def test_a_file_that_changes_during_the_start_is_refused(model, monkeypatch):
    original = loading.warm_up
    monkeypatch.setattr(loading, "warm_up", lambda *arguments: (flip_one_bit(model), original(*arguments)))
    with pytest.raises(ConfigError, match="was changed while it was being loaded"):
        async with local_runtime(model, killable=True).open():
            pass


async def test_servers_whose_weights_differ_by_one_bit_are_refused(checkpoint, model):
    flip_one_bit(model)
    with pytest.raises(ConfigError, match="in its weights"):
        async with routed([lender(model)], [lender(checkpoint())]):
            pass


async def test_the_fingerprint_is_the_same_however_files_and_ranks_divide_the_weights(checkpoint, model):
    tensors = {}
    for shard in list(model.glob("model*")):
        tensors |= (
            {name: tensor.clone() for name, tensor in load_file(shard).items()} if shard.suffix != ".json" else {}
        )
        shard.unlink()
    save_file(tensors, model / "model.safetensors")
    whole, divided = local_runtime(model), local_runtime(checkpoint(), pipeline_parallel_size=2)
    async with whole.open(), divided.open():
        assert whole.latest_runner.fingerprint == divided.latest_runner.fingerprint != m.Fingerprint()
