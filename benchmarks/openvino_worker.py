"""Runs in OpenVINO's environment. It reads a workload from each line, and prints the seconds that it took."""

import itertools
import json
import random
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def drawn(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def seconds_for(requests: int, streams: int, shared: int, unique: int, output: int) -> float:
    prefix = drawn(shared)
    options = genai.GenerationConfig(max_new_tokens=output, ignore_eos=True, do_sample=False)
    waiting = [openvino.Tensor(np.array([prefix + drawn(unique)])) for _ in range(requests)]
    began = time.perf_counter()
    handles = list[Any]()
    while waiting or handles:
        handles += [
            pipeline.add_request(next(numbers), waiting.pop(), options)
            for _ in range(min(streams - len(handles), len(waiting)))
        ]
        pipeline.step()
        for finished in [handle for handle in handles if handle.get_status() != genai.GenerationStatus.RUNNING]:
            assert len(finished.read_all()[0].generated_ids) == output
            handles.remove(finished)
    return time.perf_counter() - began


if __name__ == "__main__":
    scheduler = genai.SchedulerConfig()
    numbers = itertools.count()
    scheduler.cache_size = 2
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = 512
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precision = {"KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16"}
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", precision)
    for line in sys.stdin:
        seconds_for(requests=1, streams=1, shared=0, unique=16, output=8)
        print(seconds_for(**json.loads(line)), flush=True)
