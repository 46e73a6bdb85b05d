"""The features whose every pair is tested: how each is turned on, and what proves that it was at work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

from actors_engine.gpu.weights.codes import Codes
from actors_engine.protocol.marks import Mark


@dataclass(frozen=True)
class Feature:
    proof: Callable
    options: dict = field(default_factory=dict)
    rounds_differently: bool = False  # so the plain run has it too
    one_of: str | None = None  # the option that takes only one value
    needs: tuple[str, ...] = ()


def marked(mark):
    return lambda trial: trial.marks[mark]


def cache(**options):
    return {"kv_cache_config": options}


def drafter(kind):
    options = {"speculative_config": {"decoding_type": kind}}
    return Feature(lambda trial: any(delta.accepted for delta in trial.deltas), options, one_of="decoding_type")


def grammars(backend):
    options = {"guided_decoding_backend": backend}
    return Feature(lambda trial: any(step.masked for step in trial.steps), options, one_of="guided_decoding_backend")


def rounding(options, proof, **more):
    return Feature(proof, options, rounds_differently=True, **more)


FEATURES = {
    "chunking": Feature(lambda trial: trial.prompts_in_chunks, {"max_num_tokens": 16}),
    "block reuse": Feature(marked(Mark.HIT), cache(enable_block_reuse=True)),
    "partial reuse": Feature(marked(Mark.PARTIAL_HIT), cache(enable_partial_reuse=True), needs=("block reuse",)),
    "windows": rounding(cache(max_attention_window=[13, 4096]), marked(Mark.WINDOW_SLID)),
    "host tier": Feature(marked(Mark.HOST_HIT), cache(host_cache_size=2**22, max_tokens=120), needs=("block reuse",)),
    "fp8 KV": rounding(cache(dtype="fp8"), lambda trial: trial.pool_dtypes == {"torch.float8_e4m3fn"}),
    "preemption": Feature(marked(Mark.PREEMPTED), cache(max_tokens=72)),
    "overlap": Feature(lambda trial: trial.planned_ahead, {"disable_overlap_scheduler": False}),
    "padding": Feature(lambda trial: trial.padded, {"cuda_graph_config": {"batch_sizes": [8], "enable_padding": True}}),
    "MTP": drafter("MTP"),
    "EAGLE-3": drafter("Eagle3"),
    "n-gram": drafter("NGram"),
    "draft model": drafter("DraftTarget"),
    "relaxed acceptance": Feature(
        lambda trial: trial.lenient,
        {"speculative_config": {"use_relaxed_acceptance_for_thinking": True, "relaxed_topk": 10, "relaxed_delta": 0.6}},
    ),
    "llguidance": grammars("llguidance"),
    "xgrammar": grammars("xgrammar"),
    "`n`": Feature(lambda trial: any(len(each) == 2 and each[0].text != each[1].text for each in trial.outputs)),
    "beam search": Feature(marked(Mark.SEARCH_FINISHED)),
    "logprobs": Feature(lambda trial: all(choice.logprobs for choices in trial.outputs for choice in choices)),
    "logits processors": Feature(lambda trial: any(step.processed for step in trial.steps)),
    "`embedding_bias`": Feature(
        lambda trial: any(join.task.sampling.embedding_bias for step in trial.steps for join in step.joins)
    ),
    "returned logits": Feature(lambda trial: any(score.logits for delta in trial.deltas for score in delta.logprobs)),
    "disaggregation": Feature(marked(Mark.PULLED), {"cache_transceiver_config": {"backend": "DEFAULT"}}),
    "tensor parallel": rounding({"tp_size": 2}, lambda trial: trial.sums_across_ranks),
    "expert parallel": rounding({"ep_size": 2}, lambda trial: len(trial.expert_sets) == 2, needs=("tensor parallel",)),
    "attention DP": rounding(
        {"enable_attention_dp": True}, lambda trial: trial.schedulers_at_work > 1, needs=("tensor parallel",)
    ),
    "pipeline parallel": Feature(lambda trial: trial.steps_in_flight > 1, {"pp_size": 2}),
    "8-bit weights": rounding(
        {"quantization": "int8"}, lambda trial: trial.codes == {Codes.INT8}, one_of="quantization"
    ),
    "4-bit weights": rounding(
        {"quantization": "int4"}, lambda trial: Codes.UINT4 in trial.codes, one_of="quantization"
    ),
    "LoRA adapters": rounding(
        {}, lambda trial: any(join.prompt.adapter for step in trial.steps for join in step.joins)
    ),
    "images": rounding({}, lambda trial: any(join.prompt.images for step in trial.steps for join in step.joins)),
    "weight updates": Feature(
        lambda trial: {choice.weight_version for choices in trial.outputs for choice in choices} == {"1"},
        {"enable_weight_updates": True},
    ),
    "a runner's death": Feature(marked(Mark.RUNNER_DIED)),
}
DRAFTERS = [name for name, feature in FEATURES.items() if feature.one_of == "decoding_type"]
GRAMMARS = [name for name, feature in FEATURES.items() if feature.one_of == "guided_decoding_backend"]
WEIGHTS = [name for name, feature in FEATURES.items() if feature.one_of == "quantization"]


def obstacle(first, second):
    one_of = FEATURES[first].one_of
    return one_of if one_of == FEATURES[second].one_of else None


PAIRS = [pair for pair in combinations(FEATURES, 2) if not obstacle(*pair)]
RANKS = "tensor parallel", "expert parallel", "pipeline parallel"  # which make a run slow
ATTENTION_DP = "attention DP", *RANKS
THE_REST = [name for name in FEATURES if name not in (*DRAFTERS, *GRAMMARS, *WEIGHTS, *ATTENTION_DP)]
QUICK_COVER = [
    ("MTP", "llguidance", "8-bit weights", *RANKS, *THE_REST),
    ("MTP", "xgrammar"),
    *((name, GRAMMARS[1 - at % 2], "8-bit weights", *THE_REST) for at, name in enumerate(DRAFTERS[1:])),
    *((name, GRAMMARS[at % 2], "4-bit weights", *ATTENTION_DP) for at, name in enumerate(DRAFTERS[1:])),
]
LONG_COVER = [
    ("attention DP", "MTP", "llguidance", "4-bit weights", *RANKS, *THE_REST),
    ("attention DP", "8-bit weights"),
]
COVER = QUICK_COVER + LONG_COVER
