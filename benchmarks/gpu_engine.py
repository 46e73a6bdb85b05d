"""The whole engine on a GPU, through `LLM`: decoding and prefill apart, and then both at full load."""

import contextlib
import random
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from gpu_kernels import FORMATS, Limits, Races
from shapes import LLAMA_8B, write_checkpoint

from actors_engine import LLM, SamplingParams

PROMPT = 1000
DECODED = 128
STREAMS = (1, 32, 128)
PREFILLED_PROMPTS = 32
FULL_LOAD_OUTPUT = 1000
FULL_LOAD_REQUESTS = 448  # whose keys and values fill an 80 GB card by their end
DECLARED = {
    "bf16": {},
    "int4": {},
    "fp8": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
    "NVFP4": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
}


@contextlib.contextmanager
def engine(form: str, model: dict[str, Any] = LLAMA_8B, **options: Any) -> Iterator[LLM]:
    """With fp8 weights, the KV cache is in fp8 too."""
    cache = {"dtype": "fp8" if form == "fp8" else "auto"}
    options["quantization"] = "int4" if form == "int4" else None
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, model | DECLARED[form])
        with LLM(
            folder, load_format="dummy", kernels="cuda", max_seq_len=2048, kv_cache_config=cache, **options
        ) as llm:
            yield llm


def random_prompts(count: int) -> list[list[int]]:
    return [random.choices(range(LLAMA_8B["vocab_size"]), k=PROMPT) for _ in range(count)]


def seconds(llm: LLM, prompts: list[list[int]], tokens: int) -> float:
    began = time.perf_counter()
    results = llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True), False)
    assert all(result.outputs[0].length == tokens for result in results)
    return time.perf_counter() - began


def prefill_rate(llm: LLM) -> float:
    return PREFILLED_PROMPTS * PROMPT / min(seconds(llm, random_prompts(PREFILLED_PROMPTS), 1) for _ in range(2))


def decode_rate(llm: LLM, streams: int) -> float:
    """From how much longer DECODED more tokens take. The first round fills the cache, and captures the graphs."""
    prompts = random_prompts(streams)
    few = 8
    seconds(llm, prompts, few)
    shorter = min(seconds(llm, prompts, few) for _ in range(2))
    return streams * DECODED / (seconds(llm, prompts, few + DECODED) - shorter)


def report_steps(races: Races, limits: Limits) -> None:
    decoding = " | ".join(f"Decode, {streams} at once" for streams in STREAMS)
    print(f"\n| Tokens/s | {decoding} | Prefill | One stream, of the memory's limit |\n" + "| --- " * 6 + "|")
    for form, deterministic in [("bf16", True), ("bf16", False), ("fp8", True), ("int4", True), ("NVFP4", True)]:
        with engine(form, deterministic=deterministic, max_batch_size=max(STREAMS)) as llm:
            rates = [*(decode_rate(llm, streams) for streams in STREAMS), prefill_rate(llm)]
        name = form if deterministic else f"{form}, `deterministic: false`"
        share = rates[0] * races.bytes_per_token(FORMATS[form]) / limits.bytes_per_second
        print(f"| {name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} | {share:.0%} |", flush=True)


def report_full_load() -> None:
    with engine("fp8", max_batch_size=FULL_LOAD_REQUESTS) as llm:
        taken = seconds(llm, random_prompts(FULL_LOAD_REQUESTS), FULL_LOAD_OUTPUT)
    print(
        f"\nfp8 weights and KV cache, {FULL_LOAD_REQUESTS} requests of {PROMPT:,} tokens in and {FULL_LOAD_OUTPUT:,} "
        f"out: {FULL_LOAD_REQUESTS * FULL_LOAD_OUTPUT / taken:,.0f} output tokens/s, prefill included."
    )
