"""How close one stream on the CPU comes to the memory limit, at a model's real width and with a few of its layers.

The weights are made up, so only a config.json is needed. A token cannot be made faster than the matrices that it goes
through can be read, and a bare loop measures how fast that is.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from limits import BFLOAT16_BYTES, MemoryLoop
from shapes import BY_NAME, write_checkpoint

from actors_engine import LLM, SamplingParams
from actors_engine.gpu.kernels.interface import Matrix
from actors_engine.gpu.kernels.options import Experts
from actors_engine.gpu.kernels.weighing import Weighing
from actors_engine.gpu.layers.context import LoadContext
from actors_engine.gpu.models.decoder import Decoder
from actors_engine.gpu.models.registry import spec_of
from actors_engine.gpu.parallel.peers import Peers
from actors_engine.gpu.weights.random_weights import RandomWeights
from actors_engine.gpu.weights.stored import Packable, Stored
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.checkpoint.reading import read_config_only

ROUNDS = 5
TOKENS = 32  # in each round
SMALL_VOCABULARY = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a folder with a config.json, or one of {', '.join(BY_NAME)}")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--set", type=json.loads, default={}, help="a JSON object of other keys to change")
    arguments = parser.parse_args()
    published = BY_NAME.get(arguments.model) or json.loads(Path(arguments.model, "config.json").read_text())
    # With few layers, the logits' matrix has a larger share of the bytes than it has in the whole model.
    variants = {"with its vocabulary": {}, "the layers alone": {"vocab_size": SMALL_VOCABULARY, "pad_token_id": None}}
    for name, changes in variants.items():
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(folder, cut(published, arguments.layers, arguments.set | changes))
            print(f"{arguments.layers} layers, {name}: {measure(folder, arguments.quantization)}", flush=True)


def cut(config: dict[str, Any], layers: int, changes: dict[str, Any]) -> dict[str, Any]:
    """The first layers of a model, with the start of each list that has an entry for every layer."""
    if "text_config" in config:
        return config | {"text_config": cut(config["text_config"], layers, changes)}
    count = config["num_hidden_layers"]
    by_layer = [key for key, value in config.items() if isinstance(value, list) and len(value) == count]
    lists = {key: config[key][:layers] for key in (*by_layer, "hybrid_override_pattern") if key in config}
    return config | lists | {"num_hidden_layers": layers} | changes


def measure(folder: str, quantization: Any) -> str:
    """The engine and the loop take turns, since the machine's speed drifts."""
    nbytes = bytes_per_token(EngineConfig(model=folder, quantization=quantization))
    memory = MemoryLoop()
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True)
    seconds = []
    limits = []
    with LLM(folder, load_format="dummy", device="cpu", max_seq_len=4096, quantization=quantization) as llm:
        llm.generate([0], params)
        for first_token in range(1, ROUNDS + 1):
            limits.append(memory.bytes_per_second())
            began = time.perf_counter()
            llm.generate([first_token], params)
            seconds.append((time.perf_counter() - began) / TOKENS)
    shares = [nbytes / each / limit for each, limit in zip(seconds, limits, strict=True)]
    return (
        f"{nbytes / 1e6:.0f} MB and {median(seconds) * 1000:.1f} ms for each token, which is {median(shares):.0%} "
        f"({min(shares):.0%} to {max(shares):.0%}) of the limit of {median(limits) / 1e9:.0f} GB/s"
    )


class Counting(Weighing):
    """It adds up the bytes that one token reads, as the CPU kernels hold them. Looking up an embedding is free."""

    def __init__(self, dtype: torch.dtype, experts: Experts | None) -> None:
        super().__init__(dtype)
        self._experts = experts
        self.bytes_read = 0.0

    def pack_stack(self, count: int, weight: Callable[[int], Packable], *, gated: bool = False) -> Matrix:
        first = weight(0)
        assert isinstance(first, Stored)
        is_compressed = count == 1 and first.schemes == (None,) and self.dtype == torch.bfloat16
        each = first.nbytes / 2 * BFLOAT16_BYTES if is_compressed else first.nbytes
        self.bytes_read += each * (self._experts.chosen if self._experts and count == self._experts.count else count)
        return super().pack_stack(count, weight, gated=gated)

    def pack_embedding(self, table: Stored) -> Matrix:
        return Matrix(torch.empty(0), None, table.shape[0])

    def can_embed(self, table: Stored) -> bool:
        return False  # so that a tied matrix is packed again for the logits, and counted


def bytes_per_token(config: EngineConfig) -> float:
    """The KV cache of so short a sequence, and any recurrent state, are left out."""
    info = read_config_only(config)
    spec = spec_of(info)
    experts = spec.first_experts.experts if spec.first_experts else None
    ops = Counting(getattr(torch, info.dtype), experts)
    weights = RandomWeights(info.quantization, ops.dtype, ops.device.place, config.quantization)
    Decoder(LoadContext(ops, weights, Peers(), positions=1), spec)
    return ops.bytes_read


if __name__ == "__main__":
    main()
