"""LoRA adapters on real kernels: they agree with peft, and no request's bits depend on the adapters beside it."""

import gc
import sys

import pytest
import torch
import trio

from actors_engine import RequestError, SamplingParams
from actors_engine.gpu.kernels.low_rank import AdapterRows, LowRank, as_panels
from actors_engine.gpu.kernels.options import Activation
from actors_engine.protocol.marks import Mark
from support import gguf_models, oracle
from support.adapters import ATTENTION, MLP, by_path, complete_each, edited, peft_logprobs, write_adapter
from support.kernels import HEAVY, assert_close, attention_tolerance, both, integers
from support.local import PLAINEST, complete, local_runtime, random_prompt

SCORED = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, prompt_logprobs=3)
SAMPLED = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=2, temperature=1.0, seed=5)
PATTERNS = {
    "r": 3,
    "use_rslora": True,
    "rank_pattern": {"layers.1.mlp.up_proj": 33, "v_proj": 17},
    "alpha_pattern": {r"^model\.layers\.0\..*o_proj": 20, "[kv]_proj": 2},
}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
SLOW = pytest.mark.slow
SOAK = pytest.mark.soak


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_adds_each_rows_own_product_and_touches_no_other_row(dtype):
    ops, _ = both(dtype)
    inputs, outputs, ranks, scales = 150, 301, [5, 0, 37], [2.0, 1.0, -0.25]
    torch.manual_seed(0)
    factors = [(torch.randn(rank, inputs).to(dtype) / 12, torch.randn(outputs, rank).to(dtype) / 6) for rank in ranks]
    slots = [[as_panels(factor, ops.factor_panel) for factor in pair if factor.numel()] for pair in factors]
    starts = torch.tensor([0, *(sum(map(len, slot)) for slot in slots[:-1])]).cumsum(0)
    packed = torch.cat([*(factor for slot in slots for factor in slot), torch.full([4096], torch.nan, dtype=dtype)])
    low_rank = LowRank(packed, starts, integers(ranks), torch.tensor(scales), max_rank=40)
    x = torch.randn(30, inputs).to(ops.operand_dtype)
    before = torch.randn(30, outputs + 9)

    def added(order, tiles):
        out = before.clone()
        ops.add_low_rank(x, low_rank, AdapterRows(integers(order), integers(tiles)), out[:, 4:-5])
        return out

    of_slot = [[29, 3], [7], list(range(10, 28))]
    out = added([row for rows in of_slot for row in rows], [[0, 0, 2], [1, 2, 1], [2, 3, 16], [2, 19, 2], [0, 0, 0]])
    expected = before.clone()
    for rows, (a, b), scale in zip(of_slot, factors, scales, strict=True):
        expected[rows, 4:-5] += x[rows].float() @ a.float().T @ b.float().T * scale
    assert_close(out, expected, attention_tolerance(ops))
    assert torch.equal(out[expected == before], before[expected == before])
    assert torch.equal(added([20], [[2, 0, 1]])[20], out[20])


@pytest.mark.parametrize("activation", Activation)
def test_a_gate_by_itself_gives_the_bits_of_the_fused_one(activation):
    ops, _ = both(torch.bfloat16)
    torch.manual_seed(0)
    weight = torch.randn(2 * 43, 64).bfloat16() / 4
    x = torch.randn(3, 64).to(ops.operand_dtype)
    fused, apart = torch.zeros(2, 3, 43, dtype=ops.operand_dtype)
    gates_and_ups = torch.zeros(3, 2 * 43)
    ops.gated_linear(x, ops.pack_gated(weight), activation, fused)
    ops.linear(x, ops.pack_gates_and_ups(weight), gates_and_ups)
    ops.gate(gates_and_ups, activation, apart)
    assert fused.any() and torch.equal(apart, fused)


@HEAVY
@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("llama-biased-linear", PATTERNS, {}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}, {"kernels": "reference"}),
        ("deepseek", {"target_modules": LATENT}, {}),
        pytest.param("llama-even", PATTERNS, {"tp_size": 2, "pp_size": 2}, marks=SLOW),
        pytest.param("gemma3-multimodal", {"target_modules": r".*language_model.*_proj"}, {}, marks=SLOW),
        pytest.param("deepseek", {"target_modules": LATENT}, {"pp_size": 3}, marks=SOAK),
        pytest.param("llama-even", {}, {"tp_size": 4}, marks=SOAK),
        pytest.param("qwen3-moe", {"target_modules": ATTENTION}, {}, marks=SOAK),
        pytest.param("qwen3.5-text", {"target_modules": "all-linear"}, {"tp_size": 2}, marks=SLOW),
        pytest.param("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}, {}, marks=SOAK),
        pytest.param("gemma4-small", {"target_modules": r".*layers.*(_proj|_gate|_projection)"}, {}, marks=SOAK),
        pytest.param("gpt-oss", {"target_modules": ATTENTION}, {}, marks=SOAK),
        pytest.param("minimax-even", {"target_modules": ATTENTION}, {"tp_size": 2}, marks=SOAK),
        pytest.param("lfm2", {"target_modules": "all-linear"}, {}, marks=SOAK),
        pytest.param("nemotron-h", {"target_modules": ["in_proj", "up_proj", "v_proj"]}, {}, marks=SOAK),
    ],
)
async def test_an_adapter_agrees_with_peft(checkpoint, tmp_path, name, config, options):
    model = checkpoint(name)
    adapter = write_adapter(model, tmp_path / "adapter", **config)
    async with (runtime := local_runtime(model, dtype="float32", enable_lora=True, **options)).open():
        (result,) = await complete(runtime, [(random_prompt(37), SCORED)], adapters=[by_path(adapter)])
    tokens, reported = oracle.scored_positions(result)
    assert oracle.errors(reported, peft_logprobs(model, adapter, tokens)).max() < 1e-3
    assert oracle.errors(reported, oracle.logprobs(model, tokens)).max() > 0.1


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    configs = [PATTERNS, {"target_modules": MLP, "r": 16}, {"target_modules": ["v_proj"]}]
    return [write_adapter(checkpoint(), folder / str(seed), seed, **config) for seed, config in enumerate(configs)]


async def test_loading_adapters_into_a_slot_leaks_nothing(checkpoint, adapters):
    def objects_after(loads):
        for number in range(loads):
            slots.join(chosen[number % 2])
            slots.leave(chosen[number % 2])
        gc.collect()
        return sys.getallocatedblocks()

    async with (runtime := local_runtime(checkpoint(), max_loras=2)).open():
        await complete_each(runtime, [([1, 2], SAMPLED, adapters[2])])  # it keeps one of the two slots
        slots = runtime.runner.executor._adapters
        chosen = [runtime.input_processor.adapters.choose(by_path(adapter)) for adapter in adapters[:2]]
        before = objects_after(20)
        assert objects_after(200) - before < 1000  # a leak of one for each tensor would make about 4,000


@HEAVY
@pytest.mark.parametrize("quantization", [None, "int4"])
async def test_bits_are_the_same_alone_and_among_more_adapters_than_slots(checkpoint, adapters, tmp_path, quantization):
    broken = edited(adapters[0], tmp_path / "broken", lambda tensors: {k: v * 1e30 for k, v in tensors.items()})
    jobs = [(random_prompt(length), SAMPLED, adapter) for length in (21, 3) for adapter in [None, *adapters]]
    async with (runtime := local_runtime(checkpoint(), PLAINEST, quantization=quantization)).open():
        base = await complete_each(runtime, jobs[::4])
    async with (runtime := local_runtime(checkpoint(), PLAINEST, quantization=quantization, max_loras=1)).open():
        alone = await complete_each(runtime, jobs)
    assert alone[::4] == base
    assert len({repr(outputs) for outputs in alone}) == len(jobs)

    graphs = {"batch_sizes": [8], "enable_padding": True}
    crowded = {"max_loras": 2, "max_num_tokens": 40, "num_threads": 2, "cuda_graph_config": graphs}
    async with (runtime := local_runtime(checkpoint(), crowded, quantization=quantization)).open():
        (failed,), *together = await complete_each(runtime, [([1, 2], SAMPLED, broken), *jobs])
        assert failed.finish_reason == "error"
        assert together == alone
        assert runtime.system.marks[Mark.WAITED_FOR_AN_ADAPTER_SLOT]
        assert any(done.bucket > len(done.deltas) > 2 for done in runtime.runner.reports)
        hits = runtime.system.marks[Mark.PARTIAL_HIT]
        assert await complete_each(runtime, jobs) == alone
        assert runtime.system.marks[Mark.PARTIAL_HIT] >= hits + len(jobs)


@SLOW
@HEAVY
async def test_a_mixed_batch_keeps_its_bits_with_a_draft_model_and_a_runners_death(checkpoint, adapters, tmp_path):
    gone = edited(adapters[0], tmp_path / "gone")
    jobs = [(random_prompt(9), SAMPLED, adapter) for adapter in [None, gone, *adapters[1:]]]
    async with (runtime := local_runtime(checkpoint(), PLAINEST, enable_lora=True)).open():
        alone = await complete_each(runtime, jobs)
    drafter = {"decoding_type": "DraftTarget", "speculative_model": checkpoint()}
    async with (runtime := local_runtime(checkpoint(), killable=True, max_loras=2, speculative_config=drafter)).open():
        runtime.input_processor.adapters.choose(by_path(gone))
        for file in gone.iterdir():
            file.unlink()

        async def kill():
            while not runtime.runner.steps:
                await trio.lowlevel.checkpoint()
            runtime.runner.ranks[0].kill()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill)
            assert await complete_each(runtime, jobs) == alone
        assert runtime.system.marks[Mark.RUNNER_DIED]
        assert any(delta.accepted for done in runtime.runner.reports for delta in done.deltas)


@SLOW
async def test_a_matrix_that_takes_no_adapter_is_refused_by_name(checkpoint, tmp_path):
    model = checkpoint("deepseek")
    async with (runtime := local_runtime(model, enable_lora=True)).open():
        for target in ("kv_b_proj", "lm_head"):
            adapter = write_adapter(model, tmp_path / target, target_modules=["o_proj", target])
            with pytest.raises(RequestError, match=rf"targets \S*{target}, which"):
                await complete_each(runtime, [([1], SAMPLED, adapter)])


@SLOW
async def test_drafts_and_snapshots_of_a_recurrent_model_keep_each_adapters_bits(checkpoint, tmp_path):
    model = checkpoint("qwen3.5-text")
    adapters = [write_adapter(model, tmp_path / str(seed), seed, target_modules="all-linear") for seed in range(2)]
    jobs = [(random_prompt(4) * 10, SAMPLED, adapter) for adapter in [None, *adapters]]
    async with (runtime := local_runtime(model, PLAINEST, enable_lora=True)).open():
        alone = await complete_each(runtime, jobs)
    drafter = {"decoding_type": "DraftTarget", "speculative_model": model}
    async with (runtime := local_runtime(model, enable_lora=True, speculative_config=drafter)).open():
        assert await complete_each(runtime, jobs) == alone == await complete_each(runtime, jobs)
        assert any(delta.accepted for done in runtime.runner.reports for delta in done.deltas)
        assert any(delta.drafted > delta.accepted for done in runtime.runner.reports for delta in done.deltas)


@SLOW
async def test_an_adapter_fits_a_gguf_file_whose_rows_are_in_another_order(tmp_path):
    gguf_models.original("llama3").save_pretrained(model := tmp_path / "model")
    adapter = write_adapter(model, tmp_path / "adapter")
    async with (runtime := local_runtime(gguf_models.sample_file("llama3"), dtype="float32", enable_lora=True)).open():
        (result,) = await complete(runtime, [(random_prompt(20), SCORED)], adapters=[by_path(adapter)])
    tokens, reported = oracle.scored_positions(result)
    assert oracle.errors(reported, peft_logprobs(model, adapter, tokens)).max() < 1e-3
