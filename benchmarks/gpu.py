"""`make bench-gpu`: the shape of Llama-3.1-8B with random weights, kernel by kernel and then through the engine."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from shapes import LLAMA_8B, write_checkpoint
from torch import Tensor
from torch.nn import functional

from actors_engine import LLM, ConfigError, SamplingParams
from actors_engine.gpu.batch import RowBuffer, Shape
from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cuda.kernels import CudaKernels
from actors_engine.gpu.kernels.interface import LayerCache, Picks, Rows
from actors_engine.gpu.sampler import Sampler

BF16, BLOCK = torch.bfloat16, 32


class Sizes(NamedTuple):
    model: dict[str, Any] = LLAMA_8B
    streams: int = 256
    context: int = 2048
    prompt: int = 128
    output: int = 256
    beyond_cache: int = 2**28  # bytes of weights that are read in turn, so that none comes from the L2 cache


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float


class Race(NamedTuple):
    name: str
    ours: Callable[[], Any]
    torchs: Callable[[], Any]
    moved: int  # bytes, at the least
    flops: int = 0
    calls: int = 1  # that each of the two functions makes


class Races:
    def __init__(self, ops: CudaKernels, sizes: Sizes) -> None:
        self.ops, self.sizes, model = ops, sizes, sizes.model
        self.hidden, self.inner, self.vocab = model["hidden_size"], model["intermediate_size"], model["vocab_size"]
        self.heads, self.kv_heads = model["num_attention_heads"], model["num_key_value_heads"]
        self.dim = self.hidden // self.heads
        self.qkv = self.hidden + 2 * self.kv_heads * self.dim
        self.layer_shapes = {
            "qkv": (self.qkv, self.hidden),
            "output": (self.hidden, self.hidden),
            "gate and up": (2 * self.inner, self.hidden),
            "down": (self.hidden, self.inner),
        }

    @property
    def bytes_per_token(self) -> int:
        layer = sum(outputs * inputs for outputs, inputs in self.layer_shapes.values())
        return int(2 * (self.sizes.model["num_hidden_layers"] * layer + self.vocab * self.hidden))

    def __iter__(self) -> Iterator[Race]:
        streams, context = self.sizes.streams, self.sizes.context
        for name, shape in (self.layer_shapes | {"logits": (self.vocab, self.hidden)}).items():
            yield from (self.matmul(name, rows, *shape) for rows in (1, streams, context))
        yield from (self.attention(*step) for step in [(1, 1), (streams, 1), (1, context)])
        yield from (race(rows) for race in (self.norm, self.rope, self.sample) for rows in (1, streams))

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.ops.device.place)

    def matmul(self, name: str, rows: int, outputs: int, inputs: int) -> Race:
        ops, gated, x = self.ops, name == "gate and up", self.random(rows, inputs, dtype=BF16)
        pack, copies = ops.pack_gated if gated else ops.pack, -(-self.sizes.beyond_cache // (2 * outputs * inputs))
        matrices = [pack(self.random(outputs, inputs, dtype=BF16)) for _ in range(copies)]
        out = self.random(rows, matrices[0].outputs, dtype=BF16 if gated else torch.float32)

        def ours() -> None:
            for matrix in matrices:
                ops.gated_linear(x, matrix, "silu", out) if gated else ops.linear(x, matrix, out)

        def torchs() -> None:
            for matrix in matrices:
                products = functional.linear(x, matrix.weight)
                if gated:
                    functional.silu(products[:, : self.inner]).mul_(products[:, self.inner :])

        moved = matrices[0].weight.nbytes + x.nbytes + out.nbytes
        return Race(f"{name}, {rows} rows", ours, torchs, moved, 2 * rows * outputs * inputs, copies)

    def step(self, sequences: int, each: int) -> tuple[Rows, LayerCache]:
        """The last rows of sequences that fill the context."""
        device, context = self.ops.device, self.sizes.context
        buffer, spans = RowBuffer(device, sequences * each, 0), [(s, context - each, context) for s in range(sequences)]
        tables = device.put(torch.randperm(sequences * context // BLOCK, dtype=torch.int32).view(sequences, -1))
        pages = self.random(tables.numel(), self.kv_heads, 2, BLOCK * self.dim, dtype=BF16)
        return buffer.view(buffer.fill(spans, Shape(0, 0, 0, 0))), LayerCache(pages, tables, BLOCK, None)

    def attention(self, sequences: int, each: int) -> Race:
        """torch's keys and values are contiguous."""
        (rows, cache), context = self.step(sequences, each), self.sizes.context
        queries, out = (self.random(sequences * each, self.hidden, dtype=dtype) for dtype in (torch.float32, BF16))
        query = self.random(sequences, self.heads, each, self.dim, dtype=BF16)
        keys, values = cache.pages.view(2, sequences, self.kv_heads, context, self.dim)
        return Race(
            f"attention, {sequences} x {each} rows over {context} positions",
            lambda: self.ops.attention(queries, self.dim**-0.5, rows, cache, out),
            lambda: functional.scaled_dot_product_attention(query, keys, values, is_causal=each > 1, enable_gqa=True),
            cache.pages.nbytes + queries.nbytes + out.nbytes,
            4 * queries.numel() * (context - each // 2),
        )

    def norm(self, rows: int) -> Race:
        x, weight = self.random(rows, self.hidden), self.random(self.hidden)
        out = x.to(BF16)
        return Race(
            f"norm, {rows} rows",
            lambda: self.ops.rms_norm(x, weight, 1e-5, out),
            lambda: out.copy_(functional.rms_norm(x, [self.hidden], weight, 1e-5)),
            x.nbytes + out.nbytes,
        )

    def rope(self, count: int) -> Race:
        (rows, cache), qkv = self.step(count, 1), self.random(count, self.qkv)
        rotations, heads = self.random(self.sizes.context, self.dim).clamp(-0.7, 0.7), qkv.view(count, -1, self.dim)
        slots = cache.pages.view(-1, 2 * self.kv_heads, self.dim)

        def torchs() -> None:
            cos, sin = rotations[rows.positions, None].chunk(2, -1)
            low, high = (turned := heads[:, : -self.kv_heads]).chunk(2, -1)
            turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))
            slots[rows.seats] = heads[:, self.heads :].to(BF16)

        name = f"RoPE and the cache write, {count} rows"
        return Race(name, lambda: self.ops.rotate_and_store(qkv, rotations, rows, cache), torchs, 2 * qkv.nbytes)

    def sample(self, rows: int) -> Race:
        state, logits = Sampler(self.ops, 1, 1).state, 4 * self.random(rows, self.vocab)
        for setting, value in [(state.temperature, 1.0), (state.top_p, 0.9), (state.penalties[:, 0], 1.0)]:
            setting.fill_(value)
        zeros, out = self.ops.device.zeros([2, rows], torch.int32)
        picks = Picks(zeros, zeros, zeros, zeros, zeros)

        def torchs() -> Tensor:
            shares, tokens = logits.softmax(-1).sort(descending=True)
            shares.masked_fill_(shares.cumsum(-1) - shares >= 0.9, 0)
            return tokens.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True))

        return Race(f"top_p, {rows} rows", lambda: self.ops.sample(logits, picks, state, out), torchs, logits.nbytes)


def card_limits(ops: CudaKernels) -> Limits:
    """Memory's is from its clock and its bus. No property gives the tensor cores', so that is cuBLAS at its best."""
    card, square = torch.cuda.get_device_properties(), torch.randn(8192, 8192, dtype=BF16, device=ops.device.place)
    seconds = ops.device.seconds(lambda: ops.device.multiply(square, square, torch.empty_like(square)))
    limits = Limits(2 * 1000 * card.memory_clock_rate * card.memory_bus_width / 8, 2 * len(square) ** 3 / seconds)
    print(f"{card.name}: {limits.bytes_per_second / 1e9:.0f} GB/s, {limits.flops / 1e12:.0f} TFLOP/s")
    return limits


def report_kernels(races: Races, limits: Limits) -> None:
    print("\n| Kernel | Ours, µs | torch, µs | Of the card's limit |\n| --- | --- | --- | --- |")
    for race in races:
        ours, torchs = (races.ops.device.seconds(run) / race.calls for run in (race.ours, race.torchs))
        least = max(race.moved / limits.bytes_per_second, race.flops / limits.flops)
        print(f"| {race.name} | {1e6 * ours:.1f} | {1e6 * torchs:.1f} | {least / ours:.0%} |", flush=True)


def tokens_per_second(llm: LLM, sizes: Sizes, streams: int) -> float:
    prompts = [random.choices(range(sizes.model["vocab_size"]), k=sizes.prompt) for _ in range(streams)]
    began = time.perf_counter()
    results = llm.generate(prompts, SamplingParams(max_tokens=sizes.output, ignore_eos=True), False)
    return sum(result.outputs[0].length for result in results) / (time.perf_counter() - began)


def report_engine(sizes: Sizes, most_per_second: float) -> None:
    """Prefill counts in the time. The best of two rounds, since the first also captures the graphs."""
    loads, rates = (1, sizes.streams), []
    options = {"load_format": "dummy", "kernels": "cuda", "max_num_tokens": sizes.context, "max_seq_len": sizes.context}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, sizes.model)
        for deterministic in (True, False):
            with LLM(folder, deterministic=deterministic, max_batch_size=sizes.streams, **options) as llm:
                rates.append([max(tokens_per_second(llm, sizes, streams) for _ in range(2)) for streams in loads])
    print("\n| Streams | Tokens/s | With `deterministic: false` | Cost of determinism |\n| --- | --- | --- | --- |")
    for streams, ours, waived in zip(loads, *rates, strict=True):
        print(f"| {streams} | {ours:.1f} | {waived:.1f} | {1 - ours / waived:.1%} |")
    print(f"\nOne stream reads the weights at {rates[0][0] / most_per_second:.0%} of the memory's limit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["kernels", "engine"])
    only, sizes = parser.parse_args().only, Sizes()
    try:
        ops = load_kernels("cuda", BF16, 1, "cuda")
        assert isinstance(ops, CudaKernels)
        races, limits = Races(ops, sizes), card_limits(ops)
        if only != "engine":
            report_kernels(races, limits)
        torch.cuda.empty_cache()
        if only != "kernels":
            report_engine(sizes, limits.bytes_per_second / races.bytes_per_token)
    except ConfigError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
