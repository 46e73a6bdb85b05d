"""What speculation gains and costs one stream: engines with and without a drafter, in turns, on the same tokens."""

import argparse
import contextlib
import statistics
import time
from typing import Any

from transformers import PreTrainedTokenizerFast

from actors_engine import LLM, SamplingParams

CODE = '''def summarise(orders):
    """Count the orders of each customer, and add up what they cost."""
    summary = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        entry = summary.setdefault(order.customer, {"count": 0, "total": 0.0})
        entry["count"] += 1
        entry["total"] += order.quantity * order.unit_price
    for entry in summary.values():
        entry["average"] = entry["total"] / entry["count"]
    return dict(sorted(summary.items(), key=lambda item: item[1]["total"], reverse=True))
'''
PROMPTS = {
    "code editing": f"Rename `summarise` to `report` and print the whole function.\n\n```python\n{CODE}```",
    "free prose": "Write a short story about a lighthouse keeper who finds a map.",
}


def generation_seconds(llm: LLM, prompt: str, params: SamplingParams) -> tuple[float, list[int]]:
    """The prompt is in the cache from the first round, so this is the time of decoding."""
    began = time.perf_counter()
    result: Any = llm.generate(prompt, params, use_tqdm=False)
    return time.perf_counter() - began, result.outputs[0].token_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    drafters = {
        "none": None,
        "NGram": {"decoding_type": "NGram"},
        "DraftTarget": {"decoding_type": "DraftTarget", "speculative_model": arguments.draft},
    }
    tokenizer = PreTrainedTokenizerFast.from_pretrained(arguments.model)
    params = SamplingParams(max_tokens=arguments.tokens)

    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(LLM(arguments.model, speculative_config=config)) for config in drafters.values()]
        print(f"{arguments.model}, greedy; median of {arguments.rounds} rounds, with the ratios' range\n")
        print("| Prompt | Drafter | Tokens | Tokens/s | Ratio |\n| --- | --- | --- | --- | --- |")
        for name, text in PROMPTS.items():
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            for llm in engines:
                generation_seconds(llm, prompt, SamplingParams(max_tokens=8))
            rounds = [[generation_seconds(llm, prompt, params) for llm in engines] for _ in range(arguments.rounds)]
            expected = rounds[0][0][1]
            assert all(tokens == expected for results in rounds for _, tokens in results), "a drafter changed a token"
            for column, drafter in enumerate(drafters):
                rate = len(expected) / statistics.median(results[column][0] for results in rounds)
                ratios = [results[0][0] / results[column][0] for results in rounds]
                ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                print(f"| {name} | {drafter} | {len(expected)} | {rate:.1f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
