"""How fast some matmuls and attention are, against what the device can do at best."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from ..device import Device
from ..kernels.interface import Kernels, Matrix
from .dense import RandomProjection, project, result_dtype
from .inputs import Inputs, to_device
from .paged import CHECKED_SLOT, PagedLayer, RandomSequence, Span
from .shapes import Heads, Projection, Shapes, describe_heads, describe_projection, kv_cache_dtype

if TYPE_CHECKING:
    from ..kernels.cuda.gpu import Gpu

TIMED_RUNS = 3
MAX_COPIES = 64


class Sizes(NamedTuple):
    beyond_caches: int  # bytes, so many that reading them in turn is reading memory
    square: int  # the side of torch's matmul
    rows: tuple[int, ...]  # of our matmuls
    max_memory_bound_rows: int  # beyond so many, it hardly matters whether a matrix is in a cache
    context: int
    sequences: int  # that decode together


GPU_SIZES = Sizes(
    beyond_caches=2**29, square=8192, rows=(1, 64, 2048), max_memory_bound_rows=256, context=4096, sequences=64
)
CPU_SIZES = Sizes(
    beyond_caches=2**27, square=1024, rows=(1, 16, 256), max_memory_bound_rows=4, context=1024, sequences=32
)


class DeviceLimits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


class KernelTiming(NamedTuple):
    name: str
    seconds: float
    bytes: int  # of the weights, or of the keys and values
    flops: int

    def shares(self, limits: DeviceLimits) -> tuple[float, float]:
        """The shares of the memory bandwidth and of torch's matmul rate. The larger one is the bottleneck."""
        of_memory = self.bytes / self.seconds / limits.bytes_per_second
        of_matmul = self.flops / self.seconds / limits.flops_per_second
        return of_memory, of_matmul


def measure_limits(ops: Kernels, sizes: Sizes, threads: int) -> DeviceLimits:
    device = ops.device
    source = device.zeros([sizes.beyond_caches // 2], torch.float32, huge_pages=True).fill_(1)
    target = device.zeros(source.shape, torch.float32, huge_pages=True)
    total = device.zeros([], torch.float32)
    # Random values, as zeros draw less power and let a card run faster.
    square = to_device(device, Inputs(ops.dtype).normal(sizes.square, sizes.square), ops.operand_dtype)
    product = device.zeros(square.shape, square.dtype)
    with _torch_threads(threads):
        reading = _seconds(device, partial(torch.sum, source, 0, out=total))
        copying = _seconds(device, partial(target.copy_, source))
        multiplying = _seconds(device, partial(torch.mm, square, square.T, out=product))
    bandwidth = max(source.nbytes / reading, 2 * source.nbytes / copying)
    return DeviceLimits(bandwidth, 2 * sizes.square**3 / multiplying)


def time_kernels(ops: Kernels, shapes: Shapes, sizes: Sizes) -> Iterator[KernelTiming]:
    gated = [projection for projection in shapes.projections if projection.activation]  # a layer's largest
    for projection in gated or shapes.projections[:1]:
        yield from _time_matmul(ops, projection, sizes)
    for heads in shapes.attention:
        for fp8 in shapes.fp8_kv_cache:
            yield from _time_attention(ops, heads, fp8, shapes.tokens_per_block, sizes)


def _time_matmul(ops: Kernels, projection: Projection, sizes: Sizes) -> Iterator[KernelTiming]:
    inputs = Inputs(ops.dtype)
    scheme = projection.scheme
    outputs = projection.outputs * (2 if projection.activation else 1)
    count = outputs * projection.inputs
    nbytes = scheme.nbytes(outputs, projection.inputs) if scheme else count * ops.dtype.itemsize
    # As in a model, a matrix has left the caches before its turn comes again.
    weights = RandomProjection(inputs, projection)
    copies = [weights.pack(ops, weights.outputs) for _ in range(min(-(-sizes.beyond_caches // nbytes), MAX_COPIES))]
    x = to_device(ops.device, inputs.activations(max(sizes.rows), projection.inputs), ops.operand_dtype)
    out = ops.device.zeros([len(x), projection.outputs], result_dtype(ops, projection))

    def multiply(rows: int, matrices: list[Matrix]) -> None:
        for matrix in matrices:
            project(ops, projection, x[:rows], matrix, out[:rows])

    for rows in sizes.rows:
        matrices = copies if rows <= sizes.max_memory_bound_rows else copies[:2]
        seconds = _kernel_seconds(ops, partial(multiply, rows, matrices)) / len(matrices)
        name = f"{describe_projection(projection)}, batch of {rows}"
        yield KernelTiming(name, seconds, nbytes, 2 * rows * count)


def _time_attention(ops: Kernels, heads: Heads, fp8: bool, block: int, sizes: Sizes) -> Iterator[KernelTiming]:
    context = sizes.context
    sequence = RandomSequence(heads, context, kv_cache_dtype(ops.dtype, fp8))
    layer = PagedLayer(ops, sequence, [context] * sizes.sequences, block, window=None)
    slots = range(CHECKED_SLOT, CHECKED_SLOT + sizes.sequences)
    for slot in slots:
        layer.store([Span(slot, 0, context)])
    sequence_bytes = sequence.entries.numel() * sequence.cache_dtype.itemsize
    flops_per_position = 2 * heads.heads * (sequence.key_dim + sequence.value_dim)
    steps = {
        f"decode of 1 sequence at {context}": [Span(CHECKED_SLOT, context - 1, context)],
        f"decode of {len(slots)} sequences at {context}": [Span(slot, context - 1, context) for slot in slots],
        f"prefill of {context}": [Span(CHECKED_SLOT, 0, context)],
    }
    for step, spans in steps.items():
        seconds = _kernel_seconds(ops, layer.store(spans).attend)
        seen = sum(position + 1 for span in spans for position in range(span.start, span.end))
        name = f"{describe_heads(heads)}{', fp8 KV cache' * fp8}, {step}"
        yield KernelTiming(name, seconds, len(spans) * sequence_bytes, seen * flops_per_position)


def _kernel_seconds(ops: Kernels, operations: Callable[[], None]) -> float:
    """Without the Python around the launches, as in a step. A GPU makes its own graph of them."""
    return _seconds(ops.device, operations if ops.device.has_own_memory else ops.record(operations))


def _seconds(device: Device, operations: Callable[[], object]) -> float:
    def run() -> None:
        operations()

    if device.has_own_memory:
        return cast("Gpu", device).seconds(run)
    run()
    timings = []
    for _ in range(TIMED_RUNS):
        began = time.perf_counter()
        run()
        timings.append(time.perf_counter() - began)
    return min(timings)


@contextlib.contextmanager
def _torch_threads(threads: int) -> Iterator[None]:
    """The CPU kernels leave torch only one."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
