"""Where a CPU step's time goes, without the scheduler or HTTP: each kernel's launches are replayed by themselves."""

import argparse
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from statistics import median
from typing import Any

from actors_engine.gpu.kernels.cpu.jit import Kernel, KernelCall
from actors_engine.gpu.kernels.cpu.kernels import CpuKernels
from actors_engine.gpu.kernels.cpu.thread_pool import Program
from actors_engine.gpu.kernels.interface import QUERY_TILE
from actors_engine.gpu.loading import load_stage
from actors_engine.gpu.parallel.store import Store
from actors_engine.gpu.parallel.world import World
from actors_engine.gpu.step.batch import Extent, Shape
from actors_engine.gpu.step.executor import Executor
from actors_engine.gpu.step.stage import Stage
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.checkpoint.reading import read_checkpoint

STEPS = {  # sequences, the tokens that each has, and its rows
    "1 stream at 96 tokens": (1, 96, 1),
    "16 streams at 192": (16, 192, 1),
    "512 prompt tokens after 1,024": (1, 1024, 512),
}
SHORTER_STEPS = {  # those of the workloads for a larger model
    "1 stream at 64 tokens": (1, 64, 1),
    "8 streams at 56": (8, 56, 1),
    "512 prompt tokens after 512": (1, 512, 512),
}
PART_OF_KERNEL = {"linear": "Matmuls", "gated_linear": "Matmuls", "round_rows": "Rounding", "attend": "Attention"}
PART_OF_KERNEL |= {"_convolve": "Convolution", "_scan": "Scan"}
PARTS = "Matmuls", "Rounding", "Attention", "Convolution", "Scan", "Other kernels"
SECONDS = 6.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shorter", action="store_true", help="times the steps of `chat`, `crowd` and `document`")
    arguments = parser.parse_args()
    config = EngineConfig(model=arguments.model, device="cpu")
    world = World(config, 0, Store(lambda _: None), "")
    stage = load_stage(m.Start(0, read_checkpoint(config)[0], config, None), lambda _: None, world)
    stage.pool.pages[:256].zero_()  # so that they are real memory
    launches = record_launches()
    assert isinstance(stage, Executor) and isinstance(stage.ops, CpuKernels)
    for name, shape in (SHORTER_STEPS if arguments.shorter else STEPS).items():
        rows, tiles, sample_rows, *_ = (step := partial(run_step, stage, *shape))()
        extent = Extent(rows, tiles, min(shape[2], QUERY_TILE))
        launches.clear()
        stage.ops.record(partial(stage._forward_pass, extent))
        stage.ops.record(partial(stage._logit_pass, sample_rows))
        parts = {part: partial(stage.ops._threads.run, Program(launches[part])) for part in PARTS if launches[part]}
        times = median_seconds([step, *parts.values()])
        cells = [f"{part} {seconds * 1000:.1f} ms" for part, seconds in zip(["Whole step", *parts], times, strict=True)]
        print(f"{name}: {', '.join(cells)}", flush=True)


def record_launches() -> defaultdict[str, list[KernelCall]]:
    launches = defaultdict[str, list[KernelCall]](list)
    launch = Kernel.__call__

    def recorded(kernel: Kernel, *arguments: Any, **options: Any) -> KernelCall:
        made = launch(kernel, *arguments, **options)
        launches[PART_OF_KERNEL.get(kernel.function.__name__, "Other kernels")].append(made)
        return made

    Kernel.__call__ = recorded  # type: ignore[method-assign, assignment]
    return launches


def run_step(stage: Stage, sequences: int, known: int, rows: int) -> Shape:
    length = known + rows
    blocks = stage.layout.blocks(known + rows)
    joins = tuple(m.Join(sequence, m.Prompt((5,) * length), m.Generate(1)) for sequence in range(sequences))
    needed = {number: blocks * group.pages_per_block for number, group in enumerate(stage.layout.groups)}
    if stage.layout.states:
        needed[stage.layout.states.number] = stage.layout.pages_per_state
    pages = count()
    edits = [tuple(m.TableEdit(group, 0, tuple(islice(pages, size))) for group, size in needed.items()) for _ in joins]
    grants = tuple(m.Grant(sequence, known, length, tables) for sequence, tables in enumerate(edits))
    launched = stage.launch(m.Step(0, 0, (), joins, grants))
    collect = stage.sample(launched, {})
    collect()
    for join in joins:
        stage.leave(join.sequence)
    return launched.shape


def median_seconds(operations: list[Callable[[], object]]) -> list[float]:
    return [median(timings) for timings in zip(*in_turns(operations, SECONDS), strict=True)]


def in_turns(operations: list[Callable[[], object]], seconds: float) -> list[list[float]]:
    """The time that each operation took, in every round."""
    rounds = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        rounds.append([timeit.timeit(operation, number=1) for operation in operations])
    return rounds


if __name__ == "__main__":
    main()
