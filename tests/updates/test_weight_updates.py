"""After an update an engine gives a new engine's bits, and a bad update changes nothing."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import trio

from actors_engine import Engine, RequestError, SamplingParams, UnavailableError
from actors_engine.gpu.kernels.cpu import jit
from actors_engine.gpu.loading import StageLoader
from actors_engine.protocol.errors import ConfigError
from actors_engine.protocol.marks import Mark
from actors_engine.server.engine import weight_copies
from support import gguf_models, pooling, published, tiny
from support.cluster import all_blocks_return, routed
from support.edited import with_config
from support.local import local_runtime
from support.quantised import rewritten, tensors_of
from support.trained import words
from support.updates import JOBS, of_a_new_engine, replies, trained, trained_copy, updatable, update

QUANTISED = Path(__file__).parents[1] / "samples/quantised"
NORM = "model.norm.weight"
SLOW = pytest.mark.slow


async def check_an_update(model, new, **options):
    expected = await of_a_new_engine(new, **options)
    async with (runtime := updatable(model, **options)).open():
        before = await replies(runtime)
        compiled = jit.compile_native.cache_info().currsize
        assert await update(runtime, new) == "1"
        after = await replies(runtime)
    assert after == expected != before
    assert [reply.weight_version for reply in before + after] == ["0", "0", "1", "1"]
    assert jit.compile_native.cache_info().currsize == compiled


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "deepseek" else pytest.mark.soak) for name in tiny.MODELS]
)
async def test_every_family_gives_the_bits_of_a_new_engine(checkpoint, tmp_path, name):
    await check_an_update(checkpoint(name), trained_copy(checkpoint(name), tmp_path / "new"))


@pytest.mark.parametrize(
    "options",
    [pytest.param({"quantization": "int4"}, marks=SLOW), pytest.param({"tp_size": 2, "pp_size": 2}, marks=SLOW)],
    ids=str,
)
async def test_it_is_rounded_and_split_as_at_a_start(checkpoint, tmp_path, options):
    model = checkpoint("llama-even")
    await check_an_update(model, trained_copy(model, tmp_path / "new"), **options)


@SLOW
async def test_a_quantised_checkpoint_takes_its_own_format(tmp_path):
    model = shutil.copytree(QUANTISED / "w4a16", tmp_path / "old")
    tiny.byte_tokenizer().save_pretrained(model)
    await check_an_update(model, trained_copy(model, tmp_path / "new"))


@pytest.mark.soak
async def test_an_encoder_is_updated_too(tmp_path):
    pooling.save_model(model := tmp_path / "old")
    new = trained_copy(model, tmp_path / "new")
    async with Engine(new) as fresh, Engine(model, enable_weight_updates=True) as engine:
        before = await engine.embed("A cat")
        await engine.sleep()
        await engine.update_weights(new)
        await engine.wake_up()
        after, expected = await engine.embed("A cat"), await fresh.embed("A cat")
    assert after[0].outputs == expected[0].outputs != before[0].outputs


@SLOW
async def test_a_gguf_file_takes_another(tmp_path):
    norm, _ = gguf_models.raw_tensors("qwen3")["output_norm.weight"]
    new = gguf_models.edited("qwen3", tmp_path / "new.gguf", tensors={"output_norm.weight": norm * 2})
    await check_an_update(gguf_models.sample_file("qwen3"), new)


@SLOW
async def test_a_model_that_transformers_runs_is_updated_without_the_updates_code(tmp_path):
    tiny.save_random("olmo2", tiny.SHAPE | {"pad_token_id": None}, model := tmp_path / "old")
    new = trained_copy(model, tmp_path / "new")
    expected = await of_a_new_engine(new, JOBS[:1])
    (new / "modeling.py").write_text("raise SystemExit")
    incomplete = {name: tensor for name, tensor in trained(model, 2).items() if name != NORM}
    async with (runtime := updatable(model)).open():
        await update(runtime, new)
        assert not list((tmp_path / "home").rglob("*.py"))
        with pytest.raises(RequestError, match=f"{NORM} is missing"):
            await update(runtime, incomplete)
        with pytest.raises(RequestError, match="differs from the served model in rms_norm_eps"):
            await update(runtime, with_config(new, tmp_path / "other", rms_norm_eps=0.5))
        assert await replies(runtime, JOBS[:1]) == expected


@SLOW
@pytest.mark.parametrize("kind", ["MTP", "Eagle3", "DraftTarget"])
async def test_a_drafter_is_updated_too(family, tmp_path, kind):
    """Its tokens never show, so it is given weights that draft badly, and then its own again."""
    speculation = family.options(kind)
    folder = Path(speculation.get("speculative_model", family.folder))
    spoilt = tensors_of(folder)
    name = next(
        name for name in spoilt if name.endswith("shared_head.norm.weight" if kind == "MTP" else "lm_head.weight")
    )
    spoilt[name] = -spoilt[name]
    part = "weights" if kind == "MTP" else "draft_weights"
    jobs = [(words(3), SamplingParams(max_tokens=30, ignore_eos=True, logprobs=1))]

    async def run():
        before = runtime.system.clients.totals.accepted
        return await replies(runtime, jobs), runtime.system.clients.totals.accepted - before

    async with (runtime := updatable(family.folder, speculative_config=speculation)).open():
        tokens, accepted = await run()
        await update(runtime, **{part: spoilt})
        same_tokens, fewer = await run()
        await update(runtime, **{part: folder})
        assert await run() == (tokens, accepted)
    assert same_tokens == tokens and fewer < accepted


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=SLOW if name == "mixtral" else pytest.mark.soak)
        for name, (family, _) in tiny.MODELS.items()
        if family != "nemotron_h"
    ],
)
async def test_a_state_dict_is_the_checkpoint_that_it_was_loaded_from(checkpoint, name):
    """In memory, transformers renames some tensors and fuses the experts."""
    config = published.load_config(model := checkpoint(name))
    in_memory = published.model_class(config.model_type).from_pretrained(model, config=config)
    async with (runtime := updatable(model, load_format="dummy")).open():
        await update(runtime, in_memory.state_dict())
        assert await replies(runtime) == await of_a_new_engine(model)


async def test_named_tensors_replace_dummy_weights_and_only_the_latest_copy_is_kept(checkpoint, copies, monkeypatch):
    monkeypatch.setattr(weight_copies, "SHARD_BYTES", 100_000)
    model = checkpoint("llama3-tied")
    tensors = tensors_of(model)
    tied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}  # as a state_dict() has them
    async with (runtime := updatable(model, load_format="dummy")).open():
        await update(runtime, trained(model))
        first = copies()
        assert await update(runtime, iter(tied.items()), version="step 7") == "step 7"
        assert len(first) > 1 and copies() and not set(first) & set(copies())
        assert await replies(runtime) == await of_a_new_engine(model)
    assert not copies()


def bad_updates(checkpoint, folder):
    model = checkpoint()
    tensors = trained(model, 2)
    without_norm = {name: tensor for name, tensor in tensors.items() if name != NORM}
    yield folder / "nowhere", "there is no folder"
    yield model / "config.json", "is a file"
    yield checkpoint("deepseek"), r"in model_type \('deepseek_v3', not 'llama'\)"
    yield with_config(model, folder / "eps", rms_norm_eps=0.5), "in rms_norm_eps"
    yield with_config(model, folder / "fp8", quantization_config={"quant_method": "fp8"}), "is not quantised as"
    yield gguf_models.sample_file("qwen3"), "the engine started from safetensors"
    yield without_norm, f"{NORM} is missing"
    yield tensors | {"lm_head.weight": torch.zeros(3, 3)}, r"lm_head.weight .* has shape \[3, 3\]"
    yield tensors | {NORM: tensors[NORM] * torch.nan}, f"{NORM} holds NaN"
    yield [*tensors.items(), (NORM, tensors[NORM])], "given twice"
    yield tensors | {NORM: [1.0]}, "pairs of a name and a tensor"
    yield tensors | {NORM: tensors[NORM].to("meta")}, "meta device"
    yield torch.nn.Linear(1, 1), "state_dict"
    yield {}, "no tensors"

    tuned = shutil.copytree(model, folder / "with an adapter")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tuned / name).touch()
    yield tuned, "has a PEFT adapter"

    file = rewritten(model, folder / "changing", tensors) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1)
    yield file.parent, "once it is complete"
    file.unlink()
    torch.save(tensors, file.with_name("pytorch_model.bin"))
    yield file.parent, "lacks model.safetensors"
    for name in ("../model.safetensors", "pytorch_model.bin"):
        file.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: name}}))
        yield file.parent, "not a safetensors file beside it"
    os.mkfifo(file)
    yield file.parent, "neither a file nor a folder"


async def test_a_bad_update_is_refused_by_name_and_leaves_the_weights_serving(checkpoint, tmp_path, copies):
    async with (runtime := updatable(checkpoint())).open():
        await update(runtime, trained(checkpoint()))
        before, kept = await replies(runtime), copies()
        for weights, complaint in bad_updates(checkpoint, tmp_path):
            with pytest.raises(RequestError, match=f"the weights are as before: .*{complaint}"):
                await update(runtime, weights)
        for arguments, complaint in [
            ({"draft_weights": checkpoint()}, "no speculative_model"),
            ({"version": "a\nb"}, "version"),
            ({"mode": "keep"}, "mix two versions"),
        ]:
            with pytest.raises(RequestError, match=complaint):
                await update(runtime, checkpoint(), **arguments)
        assert (await replies(runtime), copies(), runtime.control.version) == (before, kept, "1")
        assert runtime.statistics().restarts == 0


async def test_updates_are_off_unless_asked_for(checkpoint):
    async with (runtime := local_runtime(checkpoint())).open():
        with pytest.raises(RequestError, match="enable_weight_updates"):
            await update(runtime, checkpoint())
        assert (await replies(runtime))[0].weight_version is None


@SLOW
async def test_what_one_rank_refuses_no_rank_takes(checkpoint):
    model = checkpoint("llama-even")
    tensors = trained(model)
    async with (runtime := updatable(model, pp_size=2)).open():
        before = await replies(runtime)
        for name in sorted(tensors)[:2]:  # each rank looks at every other tensor
            with pytest.raises(RequestError, match=f"{name} holds NaN"):
                await update(runtime, tensors | {name: tensors[name] * torch.inf})
        assert await replies(runtime) == before and runtime.statistics().restarts == 0


async def test_a_runner_that_fails_halfway_is_replaced_with_the_last_weights(checkpoint, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(StageLoader, "build_stage", build_stage)
        raise ConfigError("too little memory")

    build_stage = StageLoader.build_stage
    async with (runtime := updatable(checkpoint())).open():
        await update(runtime, trained(checkpoint()))
        before = await replies(runtime)
        monkeypatch.setattr(StageLoader, "build_stage", fail_once)
        with pytest.raises(UnavailableError, match="too little memory"):
            await update(runtime, trained(checkpoint(), 2))
        after = await replies(runtime)
        assert after == before and after[0].weight_version == "1" and runtime.statistics().restarts == 1


def test_a_generator_may_use_one_buffer_for_all_its_tensors(tmp_path):
    buffer = torch.zeros(1)
    copy = weight_copies.write_tensors(tmp_path, ((name, buffer.add_(1)) for name in "ab"), {})
    assert {name: tensor.item() for name, tensor in tensors_of(copy.folder).items()} == {"a": 1, "b": 2}


def test_files_that_are_saved_again_during_the_copy_are_refused(checkpoint, tmp_path, monkeypatch):
    def copy_amid_a_save(source, target):
        copyfile(source, target)
        os.utime(shards[0], (0, 0))

    shards = sorted(shutil.copytree(checkpoint(), tmp_path / "new").glob("*.safetensors"))
    copyfile = shutil.copyfile
    monkeypatch.setattr(shutil, "copyfile", copy_amid_a_save)
    with pytest.raises(ConfigError, match="changed while it was being copied"):
        weight_copies.copy_files(tmp_path, shards, {})
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_the_copies_of_a_killed_engine_are_removed_by_the_next(tmp_path):
    abandoned = tmp_path / f"{weight_copies.PREFIX}killed"
    (abandoned / "copy").mkdir(parents=True)
    with weight_copies.folder_for_copies(str(tmp_path)) as living:
        (living / "copy").mkdir()
        with weight_copies.folder_for_copies(str(tmp_path)):
            assert living.exists() and not abandoned.exists()


async def test_servers_of_two_versions_exchange_no_blocks_and_share_no_reply(checkpoint, tmp_path):
    new = trained_copy(checkpoint(), tmp_path / "new")
    expected = await of_a_new_engine(new)
    context, generation = (updatable(checkpoint(), cache_transceiver_config={"backend": "DEFAULT"}) for _ in range(2))
    traffic = lambda: generation.system.transfers.traffic.received_bytes  # noqa: E731
    async with routed([context], [generation]) as router:
        await update(generation, new)
        assert await replies(router, JOBS[:1]) == expected[:1]
        assert not traffic() and generation.system.marks[Mark.PULL_FAILED] == 1
        await update(context, tensors_of(new), version="the same weights")
        (reply,) = await replies(router, JOBS[1:])
        assert [reply] == expected[1:] and reply.weight_version == "1" and traffic()
        await all_blocks_return(context, generation)


async def test_an_update_that_its_caller_gives_up_runs_to_its_end(checkpoint, copies):
    async with (runtime := updatable(checkpoint())).open():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(update, runtime, checkpoint())
            while runtime.control._turn.value:
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        await runtime.control.resume()
        assert (await replies(runtime))[0].weight_version == "1" and copies()
