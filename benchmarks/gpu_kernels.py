"""Each kernel at a model's shapes, against torch's and against the card's limits."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from shapes import LLAMA_8B
from torch import Tensor
from torch.nn import functional

from actors_engine.gpu.kernels.cuda.kernels import CudaKernels
from actors_engine.gpu.kernels.interface import LayerCache, Rows, SampleRows
from actors_engine.gpu.kernels.options import Activation, AttentionOptions
from actors_engine.gpu.step.batch import RowBuffer, Shape
from actors_engine.gpu.step.sampler import Sampler
from actors_engine.gpu.weights.codes import Codes
from actors_engine.gpu.weights.quantised import FP8, FP8_BY_ROW, INT4, INT8, NVFP4, Quantised, Scheme, Weight
from actors_engine.gpu.weights.rounding import quantise

BF16 = torch.bfloat16
BLOCK = 32
DISTINCT_ROWS = 64
FORMATS = {"bf16": None, "fp8": FP8_BY_ROW, "int8": INT8, "int4": INT4, "NVFP4": NVFP4}


class Sizes(NamedTuple):
    model: dict[str, Any] = LLAMA_8B
    streams: int = 256
    context: int = 2048
    beyond_cache: int = 2**27  # bytes of weights that are read in turn, so that none comes from the L2 cache


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float  # in bf16


class Race(NamedTuple):
    name: str
    ours: Callable[[], Any]
    torchs: Callable[[], Any]
    moved: int  # bytes, at the least
    flops: int = 0
    calls: int = 1  # that each of the two functions makes


def random_weight(scheme: Scheme | None, outputs: int, inputs: int, place: torch.device) -> Weight:
    values = torch.randn(outputs, inputs, dtype=BF16, device=place)
    if scheme is None:
        return values.mul_(inputs**-0.5)
    if scheme == INT4:  # rounding is slow, so a few rows are repeated
        some = quantise(values[:DISTINCT_ROWS].cpu() * inputs**-0.5, scheme)
        return some[torch.arange(outputs) % len(some.codes)]
    if scheme.codes is Codes.FP4:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=place)
    else:
        codes = (4 * values).to(scheme.codes.dtype)
    scales = (1 + torch.rand(outputs, -(-inputs // scheme.group), device=place)).to(scheme.scales)
    return Quantised(scheme, codes, scales, torch.full([outputs, 1], inputs**-0.5 / 6, device=place))


def weight_bytes(scheme: Scheme | None, outputs: int, inputs: int) -> int:
    return scheme.nbytes(outputs, inputs) if scheme else BF16.itemsize * outputs * inputs


class Races:
    def __init__(self, ops: CudaKernels, sizes: Sizes) -> None:
        self.ops = ops
        self.sizes = sizes
        model = sizes.model
        self.hidden = model["hidden_size"]
        self.inner = model["intermediate_size"]
        self.vocab = model["vocab_size"]
        self.heads = model["num_attention_heads"]
        self.kv_heads = model["num_key_value_heads"]
        self.dim = self.hidden // self.heads
        self.qkv = self.hidden + 2 * self.kv_heads * self.dim
        self.layer_shapes = {
            "qkv": (self.qkv, self.hidden),
            "output": (self.hidden, self.hidden),
            "gate and up": (2 * self.inner, self.hidden),
            "down": (self.hidden, self.inner),
        }

    def bytes_per_token(self, scheme: Scheme | None) -> int:
        """Of weights. The last matrix is never quantised."""
        layer = sum(weight_bytes(scheme, *shape) for shape in self.layer_shapes.values())
        return int(self.sizes.model["num_hidden_layers"] * layer + weight_bytes(None, self.vocab, self.hidden))

    def __iter__(self) -> Iterator[Race]:
        streams = self.sizes.streams
        context = self.sizes.context
        for form in FORMATS:
            yield from (self.layer(form, rows) for rows in (1, streams // 8, streams, context))
        for pool in (BF16, FP8):
            yield from (self.attention(pool, *step) for step in [(1, 1), (streams // 8, 1), (streams, 1), (1, context)])
        yield from (self.norm(rows) for rows in (1, streams))
        for style in ({}, {"temperature": 1.0, "top_p": 0.9}, {"temperature": 1.0, "top_k": 50}):
            yield from (self.sample(rows, style) for rows in (1, streams))

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.ops.device.place)

    def layer(self, form: str, rows: int) -> Race:
        """A layer's four matmuls. torch multiplies in bf16, whatever the format."""
        ops = self.ops
        scheme = FORMATS[form]
        place = self.ops.device.place
        moved = sum(weight_bytes(scheme, *shape) for shape in self.layer_shapes.values())
        copies = -(-self.sizes.beyond_cache // moved)
        ours: list[Callable[[], object]] = []
        torchs: list[Callable[[], object]] = []
        for name, (outputs, inputs) in list(self.layer_shapes.items()) * copies:
            x = self.random(rows, inputs, dtype=BF16)
            weight = random_weight(scheme, outputs, inputs, place)
            torchs.append(partial(functional.linear, x, self.random(outputs, inputs, dtype=BF16)))
            if name == "gate and up":
                out = self.random(rows, self.inner, dtype=BF16)
                ours.append(partial(ops.gated_linear, x, ops.pack_gated(weight), Activation.SILU, out))
            else:
                ours.append(partial(ops.linear, x, ops.pack(weight), self.random(rows, outputs), add=name != "qkv"))
        flops = 2 * rows * sum(outputs * inputs for outputs, inputs in self.layer_shapes.values())
        if scheme == FP8_BY_ROW and ops.card.has_fp8:
            flops //= 2  # they go twice as fast
        name = f"a layer's matmuls in {form}, {rows} rows"
        return Race(name, lambda: [run() for run in ours], lambda: [run() for run in torchs], moved, flops, copies)

    def step(self, pool: torch.dtype, sequences: int, each: int) -> tuple[Rows, LayerCache]:
        """The last rows of sequences that fill the context."""
        device = self.ops.device
        context = self.sizes.context
        buffer = RowBuffer(device, sequences * each, 0)
        spans = [(s, context - each, context) for s in range(sequences)]
        tables = device.put(torch.randperm(sequences * context // BLOCK, dtype=torch.int32).view(sequences, -1))
        pages = self.random(tables.numel(), self.kv_heads, 2, BLOCK * self.dim, dtype=BF16).to(pool)
        return buffer.view(buffer.fill(spans, Shape(0, 0, 0, 0))), LayerCache(pages, tables, BLOCK, None)

    def attention(self, pool: torch.dtype, sequences: int, each: int) -> Race:
        """Ours includes RoPE and the write to the pool. torch's keys and values are contiguous, and in bf16."""
        (rows, cache) = self.step(pool, sequences, each)
        context = self.sizes.context
        qkv = self.random(sequences * each, self.qkv)
        out = self.random(sequences * each, self.hidden, dtype=BF16)
        rotations = self.random(context, self.dim).clamp(-0.7, 0.7)
        reader = self.ops.pack(out[:1])
        query = self.random(sequences, self.heads, each, self.dim, dtype=BF16)
        keys, values = cache.pages.to(BF16).view(2, sequences, self.kv_heads, context, self.dim)
        return Race(
            f"attention, {'fp8' if pool == FP8 else 'bf16'} pool, {sequences} x {each} rows over {context} positions",
            lambda: self.ops.attention_for(reader, qkv, rotations, AttentionOptions(self.dim**-0.5), rows, cache, out),
            lambda: functional.scaled_dot_product_attention(query, keys, values, is_causal=each > 1, enable_gqa=True),
            cache.pages.nbytes + qkv.nbytes + out.nbytes,
            4 * out.numel() * (context - each // 2),
        )

    def norm(self, rows: int) -> Race:
        x = self.random(rows, self.hidden)
        weight = self.random(self.hidden)
        out = x.to(BF16)
        return Race(
            f"norm, {rows} rows",
            lambda: self.ops.rms_norm(x, weight, 1e-5, out),
            lambda: out.copy_(functional.rms_norm(x, [self.hidden], weight, 1e-5)),
            x.nbytes + out.nbytes,
        )

    def sample(self, rows: int, style: dict[str, float]) -> Race:
        state = Sampler(self.ops, 1, 1).state
        logits = 4 * self.random(rows, self.vocab)
        state.penalties[:, 0].fill_(1)
        for setting, value in ({"top_p": 1.0} | style).items():
            getattr(state, setting).fill_(value)
        zeros, out = self.ops.device.zeros([2, rows], torch.int32)
        samples = SampleRows(zeros, zeros, zeros, zeros, zeros)

        def torchs() -> Tensor:
            if not style:
                return logits.argmax(-1)
            shares, tokens = logits.softmax(-1).topk(int(style.get("top_k", self.vocab)))
            shares.masked_fill_(shares.cumsum(-1) - shares >= style.get("top_p", 1.0), 0)
            return tokens.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True))

        name = f"sampling, {next(reversed(style), 'greedy')}, {rows} rows"
        return Race(name, lambda: self.ops.sample(logits, samples, state, out), torchs, logits.nbytes)


def card_limits(ops: CudaKernels) -> Limits:
    """As measured: a large copy, counting what it reads and what it writes, and a large product by cuBLAS."""
    device = ops.device
    card = torch.cuda.get_device_properties()
    source, target = device.zeros([2, 2**30], torch.uint8)
    square, product = torch.randn(2, 8192, 8192, dtype=BF16, device=device.place)
    limits = Limits(
        2 * source.nbytes / device.seconds(lambda: target.copy_(source)),
        2 * len(square) ** 3 / device.seconds(lambda: device.multiply(square, square, product)),
    )
    print(f"{card.name}: {limits.bytes_per_second / 1e9:.0f} GB/s, {limits.flops / 1e12:.0f} TFLOP/s")
    return limits


def report_kernels(races: Races, limits: Limits) -> None:
    print("\n| Kernel | Ours, µs | torch, µs | Of the card's limit |\n| --- | --- | --- | --- |")
    for race in races:
        ours, torchs = (races.ops.device.seconds(run) / race.calls for run in (race.ours, race.torchs))
        least = max(race.moved / limits.bytes_per_second, race.flops / limits.flops)
        print(f"| {race.name} | {1e6 * ours:.1f} | {1e6 * torchs:.1f} | {least / ours:.0%} |", flush=True)
