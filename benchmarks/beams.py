"""The seconds that one beam search takes here and in transformers, in float32, and whether they find the same beams."""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
import transformers

from actors_engine import LLM, SamplingParams

NEW_TOKENS = 32
PROMPT_TOKENS = 32, 1000
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--width", type=int, default=4)
    arguments = parser.parse_args()
    peer = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    searching = SamplingParams(use_beam_search=True, n=arguments.width, max_tokens=NEW_TOKENS, ignore_eos=True)
    greedy = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True)

    with LLM(arguments.model, dtype="float32", device="cpu") as llm:

        def ours(prompt: list[int], params: SamplingParams = searching) -> list[list[int]]:
            salt = str(time.monotonic())  # so that the prompt is computed
            return [output.token_ids for output in llm.generate(prompt, params, False, cache_salt=salt).outputs]

        def theirs(prompt: list[int]) -> list[list[int]]:
            beams = {"num_beams": arguments.width, "num_return_sequences": arguments.width}
            found = peer.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS, **beams)
            return [beam[len(prompt) :] for beam in found.tolist()]

        runs: dict[str, Callable[[list[int]], list[list[int]]]]
        runs = {"beams": ours, "transformers": theirs, "greedy": lambda prompt: ours(prompt, greedy)}
        for length in PROMPT_TOKENS:
            prompt = random.Random(length).choices(range(100, 10000), k=length)
            seconds: dict[str, list[float]] = {name: [] for name in runs}
            found = {}
            for _ in range(ROUNDS):
                for name, run in runs.items():
                    began = time.perf_counter()
                    found[name] = run(prompt)
                    seconds[name].append(time.perf_counter() - began)
            medians = ", ".join(f"{name} {statistics.median(times):.2f} s" for name, times in seconds.items())
            print(f"A prompt of {length} tokens: {medians}. The same beams: {found['beams'] == found['transformers']}")


if __name__ == "__main__":
    main()
