"""What the fp8 KV cache costs: perplexity on the language reference that ships with Python."""

import math
import sys
from pydoc_data.topics import topics
from typing import Any

from transformers import PreTrainedTokenizerFast

from actors_engine import LLM, SamplingParams

PIECES = 16
LENGTH = 1024


def perplexity(model: str, original: str | None = None, **options: Any) -> float:
    """`original` is the model whose tokenizer to use, if `model` has no tokenizer.json."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(original or model)
    tokens = tokenizer.encode("\n".join(topics.values()), verbose=False)
    pieces = [tokens[at : at + LENGTH] for at in range(0, PIECES * LENGTH, LENGTH)]
    with LLM(model, **options) as llm:
        results = llm.generate(pieces, SamplingParams(max_tokens=1, prompt_logprobs=0))
    entries = [entry for result in results for entry in result.outputs[0].prompt_logprobs or []]
    logprobs = [score.logprob for entry in entries for score in entry.values()]
    return math.exp(-sum(logprobs) / len(logprobs))


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    for dtype in ("auto", "fp8"):
        print(f"{dtype}: perplexity {perplexity(name, kv_cache_config={'dtype': dtype}):.3f}")
