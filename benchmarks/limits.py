"""How fast this machine can read memory and multiply, and how long a workload would take at those rates."""

import timeit
from collections.abc import Mapping

import torch
from load import Workload

from actors_engine.gpu.kernels.cpu.jit import Kernel, KernelCall
from actors_engine.gpu.kernels.cpu.simd import Ptr, fma, load, splat, store
from actors_engine.gpu.kernels.cpu.target import LANES, REGISTER_LANES, X86
from actors_engine.gpu.kernels.cpu.thread_pool import Program, ThreadPool
from actors_engine.gpu.layers.attention import AttentionSpec
from actors_engine.gpu.memory import lazy_zeros
from actors_engine.gpu.models.registry import spec_of
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.host_limits import usable_cores
from actors_engine.server.checkpoint.reading import read_checkpoint

TASKS = 256
FLOATS = 2**19  # that each task reads
CHAINS = 10  # of dependent multiply-adds in each task
CHAIN_LENGTH = 10**5
BFLOAT16_BYTES = 1.5 if X86 else 2  # of a weight, as the kernels hold it


@Kernel
def _read(task: int, scratch: Ptr, memory: Ptr) -> None:
    """Four streams at once, which is faster than one."""
    start = memory + task * FLOATS
    apart = FLOATS // 4
    total = splat(0.0)
    for at in range(0, apart, LANES):
        address = start + at
        total = total + (
            (load(address) + load(address + apart)) + (load(address + 2 * apart) + load(address + 3 * apart))
        )
    store(scratch, total)


@Kernel
def _multiply(_task: int, scratch: Ptr, x: float) -> None:
    """Enough independent chains to keep every unit busy, and nothing else."""
    a = splat(x)
    b = splat(x + 1)
    c = splat(x + 2)
    d = splat(x + 3)
    e = splat(x + 4)
    f = -a
    g = -b
    h = -c
    i = -d
    j = -e
    for _ in range(CHAIN_LENGTH):
        a = fma(a, x, x)
        b = fma(b, x, x)
        c = fma(c, x, x)
        d = fma(d, x, x)
        e = fma(e, x, x)
        if LANES == REGISTER_LANES:  # otherwise each vector above is two chains
            f = fma(f, x, x)
            g = fma(g, x, x)
            h = fma(h, x, x)
            i = fma(i, x, x)
            j = fma(j, x, x)
    store(scratch, a + b + c + d + e + f + g + h + i + j)


def _best_seconds(threads: ThreadPool, launch: KernelCall) -> float:
    return min(timeit.repeat(lambda: threads.run(Program([launch])), number=1, repeat=30))


class MemoryLoop:
    """All cores read far more than their caches hold, and do nothing else."""

    def __init__(self) -> None:
        self._threads = ThreadPool(usable_cores())
        self._memory = lazy_zeros([TASKS * FLOATS], torch.float32, huge_pages=True).fill_(1)

    def bytes_per_second(self) -> float:
        return self._memory.nbytes / _best_seconds(self._threads, _read(self._memory, tasks=TASKS, scratch=LANES))


class MultiplyLoop:
    """All cores multiply and add in float32. A CPU with bfloat16 dot products can exceed that speed."""

    def __init__(self) -> None:
        self._threads = ThreadPool(usable_cores())

    def flops(self) -> float:
        seconds = _best_seconds(self._threads, _multiply(0.5, tasks=TASKS, scratch=LANES))
        return 2 * TASKS * CHAIN_LENGTH * CHAINS * REGISTER_LANES / seconds


class CpuLimits:
    """The best speeds that the two loops have had. Other users of a machine can halve them, so `measure` often.

    With `quantised_bytes`, the weights have that size and are multiplied as integers, so only memory counts.
    """

    def __init__(self, model: str, quantised_bytes: int | None = None) -> None:
        info = read_checkpoint(EngineConfig(model=model))[0]
        spec = spec_of(info)
        attention = spec.attention(0)
        assert isinstance(attention, AttentionSpec)
        self._query_size = info.layers * attention.heads * attention.head_dim  # in all layers
        self._kv_size = sum(layer.content.width for layer in info.cached_layers)
        mlp_size = 3 * info.layers * spec.intermediate_size
        self._body = spec.hidden_size * (2 * self._query_size + self._kv_size + mlp_size)
        self._head = spec.vocab_size * spec.hidden_size
        self._weight_bytes = BFLOAT16_BYTES if info.dtype == "bfloat16" else 2
        if quantised_bytes:
            self._weight_bytes = quantised_bytes / (self._body + self._head)
        self._is_quantised = bool(quantised_bytes)
        self._memory_loop = MemoryLoop()
        self._multiply_loop = MultiplyLoop()
        self._bytes_per_second = 0.0
        self._flops = 0.0

    def measure(self) -> None:
        self._bytes_per_second = max(self._bytes_per_second, self._memory_loop.bytes_per_second())
        self._flops = max(self._flops, self._multiply_loop.flops())

    def report(self, timings: Mapping[str, tuple[Workload, float]]) -> str:
        """How close each workload came to the limits, in the seconds that it took."""
        shares = (f"{name}: {self._seconds_for(work) / seconds:.0%}" for name, (work, seconds) in timings.items())
        limits = f"{self._bytes_per_second / 1e9:.0f} GB/s and {self._flops / 1e9:.0f} GFLOP/s"
        return "\n- ".join([f"Shares of the machine's limits, which are {limits}", *shares])

    def _seconds_for(self, work: Workload) -> float:
        """Prompts are bound by arithmetic, and each step of decoding by that or by memory."""
        prompt = work.shared + work.unique

        def flops(tokens: int, context: float) -> float:
            return tokens * (2 * self._body + 4 * self._query_size * context)

        prefill = flops(work.shared, work.shared / 2) + work.requests * flops(work.unique, prompt - work.unique / 2)
        context = prompt + work.output / 2
        cached = self._kv_size * (work.shared + work.streams * (context - work.shared))
        reading = (self._weight_bytes * (self._body + self._head) + 2 * cached) / self._bytes_per_second
        steps = work.requests / work.streams * (work.output - 1)
        if self._is_quantised:
            return (steps + 1) * reading
        computing = (flops(work.streams, context) + 2 * work.streams * self._head) / self._flops
        return prefill / self._flops + steps * max(reading, computing)
