"""A GPU that compiles and checks, and computes nothing: `python -m support.phantom CARD FOLDER OPTIONS`.

Its tensors are on torch's meta device. They take no memory, so real shapes fit, and they fail as a GPU's would when the
host reads them or mixes them with its own. Triton compiles each launch for the card, which needs no driver.
"""

import json
import re
import sys
from collections import Counter
from itertools import dropwhile
from pathlib import Path

import numpy as np
import torch
import triton
from msgspec import structs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from actors_engine.gpu import loading
from actors_engine.gpu.kernels.cuda.gpu import Gpu
from actors_engine.gpu.kernels.cuda.kernels import CudaKernels
from actors_engine.gpu.kernels.cuda.tiles import Card
from actors_engine.gpu.kernels.interface import Rows
from actors_engine.gpu.weights.quantised import Quantised
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.messages import Generate, Grant, Join, PageCopy, Pool, Prompt, Start, Step, TableEdit
from actors_engine.protocol.sampling import Sampling
from actors_engine.server.checkpoint.reading import read_checkpoint

from . import machine_code
from .local import load_alone
from .schemes import SCHEMES

CARDS = {
    "sm_80": Card(80, 108, 163 * 1024),
    "sm_89": Card(89, 128, 99 * 1024),
    "sm_90": Card(90, 132, 227 * 1024),
    "sm_100": Card(100, 148, 227 * 1024),
    "sm_120": Card(120, 170, 99 * 1024),
}
LARGEST_GRID = (2**31 - 1, 65535, 65535)
TENSOR_CORES = re.compile(r"wgmma\.mma_async|tcgen05\.mma|mma\.sync")
FP8_TENSOR_CORES = re.compile(r"mma\S*(e4m3|f8f6f4)")


class Driver:
    def __init__(self, card):
        self.get_current_target = lambda: GPUTarget("cuda", card.capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


class OnlyViews(TorchDispatchMode):
    """A graph would not replay what the host does, and would keep the address of what is allocated."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function.is_view or function is torch.ops.aten.mm.out, f"{function} within a graph"
        return function(*arguments, **keywords or {})


class OneDevice(TorchDispatchMode):
    """The meta device lets some mixtures pass which on a GPU would fail, or copy and wait."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        places = {leaf.device for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)}
        assert len(places) <= 1, f"{function} mixes the host's tensors with the device's"
        return function(*arguments, **keywords or {})


class RecordingGpu(Gpu):
    """It only notes what it is asked: "upload", "launch", "graph" or "wait"."""

    name = "phantom"
    place = torch.device("meta")

    def __init__(self, card):
        super().__init__()
        self.card = card
        self.events = []
        self.kernels_run = 0  # within graphs too

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(0 <= size <= most for size, most in zip(grid, LARGEST_GRID, strict=False))
        self.events.append("launch")
        self.kernels_run += 1

    def upload(self, array):
        self.events.append("upload")
        return torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, device=self.place)

    def read(self, tensor):
        self.wait()
        return zeros_like(tensor)

    def download(self, *tensors):
        def arrays():
            self.wait()
            return [zeros_like(tensor) for tensor in tensors]

        return arrays

    def wait(self):
        self.events.append("wait")

    def free_bytes(self):
        return 70 * 2**30

    def capture(self, operations):
        events = self.events
        self.events = []
        with OnlyViews():
            operations()
        assert set(self.events) <= {"launch"}
        size = len(self.events)
        self.events = events
        self.kernels_run -= size

        def replay():
            self.events.append("graph")
            self.kernels_run += size

        return replay

    def seconds(self, operations):
        raise NotImplementedError


def zeros_like(tensor):
    return np.zeros(tensor.shape, np.float32 if tensor.is_floating_point() else np.int32)


class PhantomGpu(RecordingGpu):
    """It also compiles every launch."""

    def __init__(self, card):
        super().__init__(card)
        self.builds = {}
        triton.runtime.driver.set_active(Driver(card))

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid)
        assert all(leaf.is_meta for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)), kernel
        build = kernel.run(*arguments, **constants, **self.launch_options, grid=grid, warmup=True)
        self.builds[build.hash] = build

    def seconds(self, operations):
        """Made up, so that the vendor wins some races and loses others."""
        operations()
        return -len(self.events) * (-1) ** len(self.builds)


def steps(layout, proposals):
    """Prefill of every size of tile, scored and guided, with a copy; then decode, in buckets and between them."""
    lengths = {}
    joined = 0
    for prompts in ([1], [16, 1], [40], [3, 100], [500], [2] * 120, [2] * 129):
        joins = []
        grants = []
        for length in prompts:
            sampling = Sampling(logprobs=2, prompt_logprobs=1, logit_bias=((1, 1.0),))
            task = Generate(1, sampling)
            score_from = 1 if length > 2 else length
            joins.append(Join(joined, Prompt((0,) * length), task, score_from=score_from, guided=joined == 1))
            edits = tuple(TableEdit(at, 0, (0,) * group.pages_per_block) for at, group in enumerate(layout.groups))
            grants.append(Grant(joined, 0, length, edits, (PageCopy((0,), (1,)),), proposals=proposals))
            lengths[joined] = length
            joined = joined + 1
        yield Step(0, 0, (), tuple(joins), tuple(grants))
        for _ in range(3):
            grants = [
                Grant(s, at, at + 1 + proposals, drafts=proposals, proposals=proposals) for s, at in lengths.items()
            ]
            lengths = {sequence: at + 1 for sequence, at in lengths.items()}
            yield Step(0, 0, (), (), tuple(grants))


def describe(build):
    facts = {
        "name": build.name,
        "shared": build.metadata.shared,
        "instructions": sorted(set(TENSOR_CORES.findall(build.asm["ptx"]))),
        "multiplies_fp8": bool(FP8_TENSOR_CORES.search(build.asm["ptx"])),
        "asynchronous_loads": "cp.async" in build.asm["ptx"],
    }
    if facts["instructions"] and build.metadata.target.arch == 90:
        loop = machine_code.inner_loop(machine_code.disassemble(build.asm["cubin"]))
        facts["loads_ahead"] = machine_code.loads_ahead(loop)
        facts["spills"] = machine_code.spills(loop)
        facts["register_races"] = machine_code.register_races(loop)
    return facts


def rehearse(card, folder, options):
    gpu = PhantomGpu(CARDS[card])
    config = parse_options(EngineConfig, {"model": folder, "load_format": "dummy", "max_num_tokens": 2304}, options)
    loading.load_kernels = lambda name, dtype, *_: CudaKernels(dtype, gpu, config.deterministic)
    spec = read_checkpoint(config)[0]
    executor = load_alone(Start(0, spec, config, None))
    warm = len(gpu.builds)
    events = Counter()
    mask = bytes(4 * -(-spec.vocab_size // 32))
    for step in steps(executor.layout, config.speculative_config.most_drafts):
        if spec.pooling:  # which has only prefill
            joins = tuple(structs.replace(join, task=Pool()) for join in step.joins)
            joined = {join.sequence for join in joins}
            grants = (structs.replace(grant, edits=(), copies=()) for grant in step.grants if grant.sequence in joined)
            step = structs.replace(step, joins=joins, grants=tuple(grants))
        gpu.events.clear()
        with OneDevice():
            executor.sample(executor.launch(step), {1: (mask,)})()
        if not step.joins:  # scoring a prompt comes after the wait
            after_the_wait = list(dropwhile("wait".__eq__, gpu.events[gpu.events.index("wait") :]))
            # The host finds n-grams in the step's results, and sends them up for the next step.
            has_ngrams = config.speculative_config.decoding_type == "NGram" and any(
                slot.drafts for slot in executor._slots.values()
            )
            assert after_the_wait == (["upload", "launch"] if has_ngrams else []), "the host waited within a step"
        events.update(gpu.events)
    builds = [describe(build) for build in gpu.builds.values()]
    report = {"builds": builds, "compiled_late": [build["name"] for build in builds[warm:]], "graphs": events["graph"]}
    return report | {"pool_bytes": executor.pool.pages.nbytes, "shared_limit": gpu.card.shared_bytes}


def compile_scheme(card, scheme):
    """The matmul of every tile, and the embedding, for a matrix of 4,096 by 4,096."""
    gpu = PhantomGpu(CARDS[card])
    ops = CudaKernels(torch.bfloat16, gpu)
    tensors = {name: gpu.zeros([4096, field.width(4096)], field.dtype) for name, field in scheme.fields.items()}
    matrix = ops.pack(Quantised(scheme, **tensors))
    out = gpu.zeros([1, 4096], torch.float32)
    zeros = gpu.zeros([1], torch.int32)
    with ops.warming_up():
        ops.linear(gpu.zeros([1, 4096], torch.bfloat16), matrix, out)
        ops.embed(zeros[None], Rows(zeros, zeros, None), matrix, 1.0, out)
    return {"builds": [describe(build) for build in gpu.builds.values()], "shared_limit": gpu.card.shared_bytes}


if __name__ == "__main__":
    card, folder, subject = sys.argv[1:]
    if subject in SCHEMES:
        report = compile_scheme(card, SCHEMES[subject])
    else:
        report = rehearse(card, folder, json.loads(subject))
    Path(folder, "report.json").write_text(json.dumps(report))
