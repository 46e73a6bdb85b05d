"""How fast torch reads memory and multiplies on this machine, and how long a workload would take at those rates."""

import time
from collections.abc import Callable

import torch
from load import Workload

from actors_engine.protocol.config import EngineConfig
from actors_engine.server.checkpoint import read_checkpoint

SIDE = 2048


class Limits:
    def __init__(self, model: str) -> None:
        self._spec = spec = read_checkpoint(EngineConfig(model=model))[0]
        attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
        self._body = spec.layers * spec.hidden_size * (attention + 3 * spec.intermediate_size)
        self._head = spec.vocab_size * spec.hidden_size
        memory, squares = torch.ones(2**27), [torch.ones(SIDE, SIDE, dtype=own) for own in _dtypes()]
        self.bytes_per_second = memory.nbytes / min(
            _best(memory.sum), _best(lambda: memory.view(-1, SIDE) @ memory[:SIDE])
        )
        self.flops = 2 * SIDE**3 / min(_best(lambda own=own: own @ own) for own in squares)  # type: ignore[misc]

    def __str__(self) -> str:
        return f"where torch reads {self.bytes_per_second / 1e9:.0f} GB/s and reaches {self.flops / 1e9:.0f} GFLOP/s"

    def seconds_for(self, work: Workload) -> float:
        """Prompts are bound by arithmetic, and each step of decoding by that or by memory."""
        spec, prompt = self._spec, work.shared + work.own

        def flops(tokens: int, context: float) -> float:
            return tokens * (2 * self._body + 4 * spec.layers * spec.heads * spec.head_dim * context)

        prefill = flops(work.shared, work.shared / 2) + work.requests * flops(work.own, prompt - work.own / 2)
        context = prompt + work.output / 2
        cached = spec.layers * spec.kv_width * (work.shared + work.streams * (context - work.shared))
        reading = 2 * (self._body + self._head + cached) / self.bytes_per_second
        computing = (flops(work.streams, context) + 2 * work.streams * self._head) / self.flops
        return prefill / self.flops + work.requests / work.streams * (work.output - 1) * max(reading, computing)


def _dtypes() -> list[torch.dtype]:
    return [torch.float32, torch.bfloat16] if torch.cpu._is_avx512_bf16_supported() else [torch.float32]


def _best(operation: Callable[[], object]) -> float:
    def seconds() -> float:
        began = time.perf_counter()
        operation()
        return time.perf_counter() - began

    return min(seconds() for _ in range(10))
