"""The time to the first token about a photo: our engine, and transformers' processor and `generate`.

    python benchmarks/images.py

Both start from the bytes of a JPEG, and each round has a new one. Our engine is then asked a second question about the
same photo. The two take turns, after a small image has warmed both up, and each one's best round counts.
"""

import argparse
import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from actors_engine import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "<|im_start|>User:<image>{}<end_of_utterance>\nAssistant:"
FIRST, SECOND = map(PROMPT.format, ["What is in this image?", "Which colours does it have?"])


def photo(width: int, height: int, seed: int) -> bytes:
    blotches = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize((width, height)).save(file, "JPEG")
    return file.getvalue()


def seconds(ask: Callable[[str, bytes], None], prompt: str, file: bytes) -> float:
    began = time.perf_counter()
    ask(prompt, file)
    return time.perf_counter() - began


def load_transformers(dtype: str) -> Callable[[str, bytes], None]:
    library: Any = transformers
    model = library.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    processor = library.AutoProcessor.from_pretrained(MODEL)

    def ask(prompt: str, file: bytes) -> None:
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1)

    return ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ask_transformers = load_transformers(arguments.dtype)
    with LLM(MODEL, dtype=arguments.dtype) as llm:

        def ask_engine(prompt: str, file: bytes) -> None:
            llm.generate({"prompt": prompt, "multi_modal_data": {"image": file}}, SamplingParams(max_tokens=1))

        cases = {
            "transformers": (ask_transformers, FIRST),
            "actors-engine": (ask_engine, FIRST),
            "actors-engine, second question": (ask_engine, SECOND),
        }
        for ask in (ask_transformers, ask_engine):
            ask(FIRST, photo(400, 50, seed=0))
        files = [photo(1600, 1200, seed) for seed in range(arguments.rounds)]
        rounds = [[seconds(ask, prompt, file) for ask, prompt in cases.values()] for file in files]

    for name, times in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"{name:31} {min(times):6.2f} s  ({', '.join(f'{each:.2f}' for each in times)})")


if __name__ == "__main__":
    main()
