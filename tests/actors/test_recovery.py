"""Real processes that are killed, frozen, starved and orphaned."""

import gc
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import trio
import trio.testing
from safetensors.torch import load_file, save_file

from actors_engine import SamplingParams
from actors_engine.actors.workers.supervisor import MAX_FAILED_STARTS
from actors_engine.protocol.marks import Mark
from actors_engine.server.engine.params import RequestOptions
from simulation.invariants import audit
from support import SMOLLM
from support.local import generate, local_runtime, random_prompt
from support.processes import Server, eventually, is_gone

TOPICS = ["rivers", "bread", "chess", "the moon", "glass", "bees", "maps", "salt"]
ASKED = {"max_tokens": 28, "ignore_eos": True, "logprobs": 1}
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 128}


def eight_streams(server, meanwhile=lambda heard: None):
    heard = [[] for _ in TOPICS]

    def listen(index):
        for event in server.events(
            prompt=f"Three facts about {TOPICS[index]}:", temperature=index % 2, seed=index, **ASKED
        ):
            scores = event["choices"][0]["logprobs"]
            heard[index] += zip(scores["tokens"], scores["token_logprobs"], strict=True)

    with ThreadPoolExecutor(len(TOPICS)) as pool:
        listening = pool.map(listen, range(len(TOPICS)))
        meanwhile(heard)
        list(listening)
    assert [len(tokens) for tokens in heard] == [ASKED["max_tokens"]] * len(TOPICS)
    return heard


def test_no_client_notices_a_kill_or_a_freeze():
    with Server(SMOLLM, "--stall_timeout", 2) as server:

        def harm(heard):
            for count, blow in ((3, signal.SIGKILL), (12, signal.SIGSTOP)):
                eventually(lambda count=count: min(map(len, heard)) >= count)
                runner = server.runner
                runner.send_signal(blow)
                assert max(map(len, heard)) < ASKED["max_tokens"]
                eventually(lambda: server.health() == 503)
                eventually(lambda runner=runner: is_gone(runner))

        expected = eight_streams(server)
        assert eight_streams(server, harm) == expected
        assert "killed by signal 9" in server.log
        assert "no progress for 2 s" in server.log
        assert server.health() == 200


@pytest.mark.soak
def test_no_client_notices_a_small_pool(tmp_path):
    with Server(SMOLLM) as server:
        expected = eight_streams(server)
    # The eight need 270 tokens between them.
    with Server(SMOLLM, "--kv_cache_max_tokens", 80, "--tokens_per_block", 8, "--trace", tmp_path / "trace") as server:
        assert eight_streams(server) == expected
        assert "max_seq_len is 80" in server.log
        server.process.terminate()
        assert server.process.wait() == 0
    assert '"until":"preempt"' in (tmp_path / "trace").read_text()


@pytest.mark.slow
def test_a_long_healthy_step_is_no_stall_and_an_idle_engine_rests_and_dies_whole():
    with Server(SMOLLM, "--stall_timeout", 0.5, "--max_num_tokens", 2048) as server:
        assert server.complete(prompt=random_prompt(800), max_tokens=1).status_code == 200
        assert "starting another" not in server.log
        time.sleep(0.3)
        processes = psutil.Process(server.process.pid), server.runner
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(1.5)
        assert [sum(process.cpu_times()[:2]) for process in processes] == pytest.approx(before, abs=0.021)
        front, runner = processes
        runner.suspend()  # so that it cannot notice by itself
        front.kill()
        eventually(lambda: is_gone(runner), 5)


@pytest.mark.parametrize("cause", ["kills", pytest.param("damaged weights", marks=pytest.mark.soak)])
@pytest.mark.slow
def test_a_runner_that_cannot_come_back_fails_everything(checkpoint, tmp_path, cause):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    with Server(model) as server:
        events = server.events(**ENDLESS)
        next(events)
        for shard in model.glob("*.safetensors"):
            shard.write_bytes(b"gone")
        killed = []
        for _ in range(1 + MAX_FAILED_STARTS * (cause == "kills")):  # a replacement, long before it has loaded
            killed.append(eventually(lambda: (runner := server.runner) not in killed and runner))
            killed[-1].kill()
        assert "cannot be restarted" in list(events)[-1]["error"]["message"]
        assert server.process.wait(30) == 1
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_busy_runner_dies_with_its_parent(checkpoint):
    with Server(checkpoint()) as server:
        runner, events = server.runner, server.events(**ENDLESS)
        next(events)
        server.process.kill()
        eventually(lambda: is_gone(runner), 5)


@pytest.mark.slow
def test_sigterm_drains_up_to_a_limit(checkpoint):
    with Server(checkpoint(), "--shutdown_timeout", 3, "--max_batch_size", 2) as server:
        runner = server.runner
        runner.suspend()
        ask, streamed = partial(server.http.stream, "POST", "/v1/completions"), ENDLESS | {"stream": True}
        with ask(json=streamed | {"max_tokens": 4, "n": 1}) as short, ask(json=streamed) as endless:
            for process in (server.process, runner):  # as a service manager does
                os.kill(process.pid, signal.SIGTERM)
            eventually(lambda: server.health() == 503)
            assert server.complete(prompt="a").status_code == 503
            runner.resume()
            assert b'"finish_reason":"length"' in short.read()
            runner.suspend()
            assert b"the engine has shut down" in endless.read()
        assert server.process.wait(30) == 0
        assert is_gone(runner)


@pytest.mark.soak
def test_sigterm_lets_a_slow_reader_finish(checkpoint):
    large = {"messages": [{"role": "user", "content": "a"}], "n": 64, "max_tokens": 200, "ignore_eos": True}
    with (
        Server(checkpoint()) as server,
        server.http.stream(
            "POST", "/v1/chat/completions", json=large | {"logprobs": True, "top_logprobs": 20}
        ) as reply,
    ):
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(5)
        assert len(json.loads(reply.read())["choices"]) == 64
        assert server.process.wait(30) == 0


def test_logits_that_are_nan_end_only_their_own_request(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    for shard in model.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        if "model.embed_tokens.weight" in tensors:
            tensors["model.embed_tokens.weight"][300] = float("nan")
            save_file(tensors, shard)
    params = SamplingParams(logit_bias={300: -100}, logprobs=0)
    scored = SamplingParams(prompt_logprobs=0)
    jobs = [([1, 300, 2], params), ([1, 2], params), ([300, *range(40)], scored), ([5] * 30, params)]
    first, second, third, fourth = generate(model, jobs, max_num_tokens=16).outputs
    assert first[0].finish_reason == third[0].finish_reason == "error"
    assert [second, fourth] == generate(checkpoint(), jobs[1::2]).outputs


@pytest.mark.parametrize("size", [80, 200])
@pytest.mark.soak
async def test_ten_waves_of_requests_with_a_third_cancelled_leave_nothing_behind(checkpoint, size):
    rng = random.Random(0)
    options = {"max_batch_size": 32, "num_threads": 1, "cuda_graph_config": None}
    runtime = local_runtime(checkpoint(), kv_cache_config={"max_tokens": 512, "tokens_per_block": 4}, **options)
    reasons = set()

    async def visit():
        params = SamplingParams(max_tokens=rng.randint(4, 24), temperature=1, stop="zq")
        stream = runtime.submit(
            runtime.input_processor.admit(rng.choices(range(4), k=rng.randint(1, 30)), params, RequestOptions()).submits
        )
        turns = rng.randrange(4) if rng.random() < 1 / 3 else -1
        if turns == 0:
            stream.abort()
        async for news in stream:
            if (turns := turns - 1) == 0:
                stream.abort()
            reasons.update(delta.ending.reason for _, delta in news if delta.ending)

    async def wave():
        async with trio.open_nursery() as nursery:
            for _ in range(size):
                nursery.start_soon(visit)
        await trio.testing.wait_all_tasks_blocked()
        runtime.runner.steps.clear()
        runtime.runner.reports.clear()
        for recordings in (runtime.runner.executor._forward_passes, runtime.runner.executor._verifier._recordings):
            recordings._others.cache_clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    async with runtime.open():
        for _ in range(6):
            await wave()
        tracemalloc.start()
        used = [await wave() for _ in range(4)]
        tracemalloc.stop()
        assert not audit(runtime.system.cache)
    # A leak shows in every wave, and a table that grows once does not. At the larger size, this is 50 bytes a request.
    assert min(after - before for before, after in itertools.pairwise(used[1:])) < 10_000
    assert reasons == {"cancelled", "length", "stop"}
    assert runtime.system.marks[Mark.PREEMPTED]
