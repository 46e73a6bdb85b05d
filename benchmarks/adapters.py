"""What LoRA adapters cost: an engine with them and one without, in turns, on the same prompts."""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from actors_engine import LLM, LoRARequest, SamplingParams


def write_adapters(model: str, folder: Path, count: int, rank: int) -> list[LoRARequest]:
    """Random ones, on every projection of attention and of the MLP."""
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    shapes = {name: module.weight.shape for name, module in skeleton.named_modules() if name.endswith("_proj")}
    requests = []
    for number in range(count):
        (path := folder / str(number)).mkdir()
        tensors = {}
        for name, (outputs, inputs) in shapes.items():
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(rank, inputs) / inputs**0.5
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(outputs, rank) / 100
        save_file(tensors, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
        requests.append(LoRARequest(path.name, number, str(path)))
    return requests


def tokens_per_second(llm: LLM, adapters: Sequence[LoRARequest | None], prompt_tokens: int, tokens: int) -> float:
    """With a stream for each of `adapters`. The prompts are new, so their prefill counts."""
    prompts = [random.choices(range(1000, 20000), k=prompt_tokens) for _ in adapters]
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)
    began = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
    return len(prompts) * tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapters = write_adapters(arguments.model, folder, arguments.adapters, arguments.rank)
        plain = stack.enter_context(LLM(arguments.model, quantization=arguments.quantization))
        tuned = stack.enter_context(LLM(arguments.model, quantization=arguments.quantization, max_loras=len(adapters)))
        streams = range(arguments.streams)
        runs: dict[str, tuple[LLM, list[LoRARequest | None]]] = {
            "Adapters off": (plain, [None for _ in streams]),
            "On, but none is used": (tuned, [None for _ in streams]),
            f"{len(adapters)} of rank {arguments.rank}": (tuned, [adapters[at % len(adapters)] for at in streams]),
        }
        for run in runs.values():
            tokens_per_second(*run, arguments.prompt_tokens, 4)
        rounds = [
            [tokens_per_second(*run, arguments.prompt_tokens, arguments.tokens) for run in runs.values()]
            for _ in range(arguments.rounds)
        ]

    print(f"{arguments.model}, {arguments.streams} streams; median of {len(rounds)} rounds, with the ratios' range\n")
    print("| Adapters | Tokens/s | Ratio |\n| --- | --- | --- |")
    for column, name in enumerate(runs):
        rate = statistics.median(rates[column] for rates in rounds)
        ratios = [rates[column] / rates[0] for rates in rounds]
        print(f"| {name} | {rate:.0f} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")


if __name__ == "__main__":
    main()
