"""What a step asks of a GPU, on one that only records it."""

import random
import runpy
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from actors_engine import SamplingParams
from actors_engine.actors.workers import runner
from actors_engine.actors.workers.heartbeat import HeartbeatThread
from actors_engine.gpu import loading
from actors_engine.gpu.kernels.cuda.kernels import CudaKernels
from actors_engine.gpu.step.executor import Executor
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.messages import Generate, Grant, Join, Prompt, Start, Step, TableEdit
from actors_engine.server.checkpoint.reading import read_checkpoint
from support.local import generate, load_alone
from support.phantom import CARDS, RecordingGpu

SHAPES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shapes.py"))
FP8 = {
    "by row": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "by block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture
def gpu(monkeypatch):
    gpu = RecordingGpu(CARDS["sm_90"])
    monkeypatch.setattr(loading, "load_kernels", lambda name, dtype, *_: CudaKernels(dtype, gpu))
    return gpu


def llama(folder, **changes):
    SHAPES["write_checkpoint"](folder, SHAPES["LLAMA_8B"] | {"vocab_size": 256} | changes)
    return folder


def decoding(folder, streams):
    """A stage with so many sequences, and steps in which each decodes a token and gets a new block."""
    options = {"model": str(folder), "load_format": "dummy", "max_batch_size": streams, "max_seq_len": 256}
    config = parse_options(EngineConfig, options)
    stage = load_alone(Start(0, read_checkpoint(config)[0], config, None))
    joins = tuple(Join(sequence, Prompt((0,)), Generate(5)) for sequence in range(streams))
    edits = (TableEdit(0, 0, (0,)),)
    return stage, [
        Step(0, at, (), () if at else joins, tuple(Grant(sequence, at, at + 1, edits) for sequence in range(streams)))
        for at in range(5)
    ]


@pytest.mark.parametrize(("form", "streams"), [("by row", 1), ("by row", 512), ("by block", 3)])
def test_a_steady_step_in_fp8_is_one_upload_and_graphs_of_at_most_300_kernels(gpu, tmp_path, form, streams):
    stage, steps = decoding(llama(tmp_path, quantization_config=FP8[form]), streams)
    for step in steps[:3]:
        gpu.events.clear()
        gpu.kernels_run = 0
        stage.sample(stage.launch(step), {})
    # The one launch puts the uploaded words in their places. The graphs are the layers, the logits and the sampler.
    assert gpu.events == ["upload", "launch", "graph", "graph", "graph"]
    assert 32 * 7 < gpu.kernels_run <= 300


def test_the_runner_launches_a_step_before_the_last_one_has_ended(gpu, tmp_path, monkeypatch):
    stage, steps = decoding(llama(tmp_path, num_hidden_layers=1), 2)
    launch, launched, reports = stage.launch, [threading.Event() for _ in steps], []

    def watched(step):
        result = launch(step)
        launched[step.step].set()
        return result

    def wait():
        """A step ends only once the next is launched. If that never comes, the test goes on and fails."""
        following = len(reports) + 1
        in_time.append(following == len(steps) or launched[following].wait(30))

    def next_step():
        if len(upcoming) == 0:
            raise ConnectionResetError
        return upcoming.pop(0), reports.append

    in_time, upcoming = [], list(steps)
    monkeypatch.setattr(stage, "launch", watched)
    monkeypatch.setattr(gpu, "wait", wait)
    heartbeat = HeartbeatThread(SimpleNamespace(send=id), 60)
    with pytest.raises(ConnectionResetError):
        runner._run_steps(stage, SimpleNamespace(next_step=next_step), heartbeat)
    assert in_time[:4] == [True] * 4
    assert [done.step for done in reports[:4]] == [0, 1, 2, 3]


@pytest.mark.slow
def test_under_a_mixed_load_99_of_100_steps_replay_graphs(gpu, tmp_path, monkeypatch):
    launch, replayed, mixed = Executor.launch, [], []

    def watched(self, step):
        gpu.events.clear()
        launched = launch(self, step)
        replayed.append(gpu.events.count("launch") <= 1)  # that of the upload
        mixed.append(not launched.shape.bucket)
        return launched

    monkeypatch.setattr(Executor, "launch", watched)
    chance = random.Random(0)
    jobs = [
        (
            chance.choices(range(256), k=min(int(chance.lognormvariate(5.5, 1)) + 1, 3500)),
            SamplingParams(max_tokens=chance.randint(20, 400), ignore_eos=True, detokenize=False),
        )
        for _ in range(600)
    ]
    options = {"max_batch_size": 16, "max_seq_len": 4096, "kv_cache_config": {"max_tokens": 2**16}}
    generate(llama(tmp_path, num_hidden_layers=1), jobs, load_format="dummy", **options)
    assert sum(mixed) > 500
    assert sum(replayed) >= 0.99 * len(replayed)
