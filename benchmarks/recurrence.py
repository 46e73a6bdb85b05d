"""The share of a CPU step that the convolution and the scan take, at a model's real width and with a few layers.

The weights are made up, and the vocabulary is small. Those kernels' launches are replayed by themselves, in turns with
the whole step.
"""

import argparse
import tempfile
from functools import partial

from one_stream import SMALL_VOCABULARY, cut
from shapes import BY_NAME, write_checkpoint
from steps import median_seconds, record_launches, run_step

from actors_engine.gpu.kernels.cpu.kernels import CpuKernels
from actors_engine.gpu.kernels.cpu.thread_pool import Program
from actors_engine.gpu.kernels.interface import QUERY_TILE
from actors_engine.gpu.loading import load_stage
from actors_engine.gpu.parallel.store import Store
from actors_engine.gpu.parallel.world import World
from actors_engine.gpu.step.batch import Extent
from actors_engine.gpu.step.stage import Stage
from actors_engine.protocol.config.engine import EngineConfig, KvCacheOptions
from actors_engine.protocol.messages import Start
from actors_engine.server.checkpoint.reading import read_checkpoint

PROMPT_TOKENS = 256
PARTS = "Convolution", "Scan"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=BY_NAME)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, cut(BY_NAME[arguments.model], arguments.layers, {"vocab_size": SMALL_VOCABULARY}))
        config = EngineConfig(
            model=folder,
            load_format="dummy",
            device="cpu",
            quantization=arguments.quantization,
            max_seq_len=2 * PROMPT_TOKENS,
            kv_cache_config=KvCacheOptions(free_gpu_memory_fraction=0.1),
        )
        start = Start(0, read_checkpoint(config)[0], config, None)
        measure_prefill(load_stage(start, lambda _: None, World(config, 0, Store(lambda _: None), "")))


def measure_prefill(stage: Stage) -> None:
    assert isinstance(stage.ops, CpuKernels)
    step = partial(run_step, stage, 1, 0, PROMPT_TOKENS)
    shape = step()
    launches = record_launches()
    stage.ops.record(partial(stage._forward_pass, Extent(shape.rows, shape.tiles, QUERY_TILE)))
    parts = {part: partial(stage.ops._threads.run, Program(launches[part])) for part in PARTS if launches[part]}
    whole, *seconds = median_seconds([step, *parts.values()])
    shares = [f"{part} {each * 1000:.1f} ms ({each / whole:.1%})" for part, each in zip(parts, seconds, strict=True)]
    print(f"A prefill of {PROMPT_TOKENS} tokens: {whole * 1000:.0f} ms. {', '.join(shares)}")


if __name__ == "__main__":
    main()
