"""`serve --data_parallel_size`, as users start it."""

import base64
import signal
import subprocess
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from actors_engine import LLM, ConfigError, LoRARequest, SamplingParams
from actors_engine.gpu import loading
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.protocol.replicas import HostShare
from actors_engine.server.cluster import replicas
from support.adapters import write_adapter
from support.local import local_llm, random_prompt
from support.processes import COMMAND, Server, eventually, is_gone, runner_of

SAMPLED = {"temperature": 0.8, "seed": 3, "logprobs": 0, "ignore_eos": True}


def replicas_of(server):
    return psutil.Process(server.process.pid).children()


def loads(server):
    return list(server.http.get("/metrics").json()[0]["servers"].values())


def logprobs_of(llm, prompt, max_tokens, **options):
    (choice,) = llm.generate(prompt, SamplingParams(max_tokens=max_tokens, **SAMPLED), **options).outputs
    return [scores[token].logprob for token, scores in zip(choice.token_ids, choice.logprobs, strict=True)]


@pytest.mark.slow
def test_replicas_give_one_servers_bits_outlive_a_death_and_end_with_ctrl_c(checkpoint, tmp_path):
    adapter = write_adapter(checkpoint(), tmp_path / "adapter")
    copies = tmp_path / "copies"
    copies.mkdir()
    flags = "-dp", 2, "--lora_modules", f"tuned={adapter}", "--lora_cache_dir", copies, "--max_seq_len", 512
    prompts = [random_prompt(20, seed) for seed in range(4)]

    def streamed(prompt, **fields):
        for event in server.events(prompt=prompt, **SAMPLED | fields):
            yield from event["choices"][0]["logprobs"]["token_logprobs"]

    with Server(checkpoint(), *flags) as server, ThreadPoolExecutor(4) as pool:
        first = replicas_of(server)
        runners = [runner_of(replica.pid) for replica in first]
        for runner in runners:  # so that the requests are still there when a replica dies
            runner.suspend()
        replies = pool.map(lambda prompt: list(streamed(prompt, max_tokens=30)), prompts)
        eventually(lambda: loads(server) == [2, 2])
        first[0].kill()
        runners[1].resume()
        replies = list(replies)
        assert server.metric("router_resumed") == 2 and server.health() == 200
        tuned = list(streamed(prompts[0], max_tokens=5, model="tuned"))
        assert [shown["url"] for shown in server.http.get("/live").json()["servers"]] == ["replica 0", "replica 1"]

        eventually(lambda: loads(server) == [0, 0])
        assert is_gone(runners[0]) and "was killed by signal 9" in server.log
        runners[1].suspend()  # now only the new replica can answer
        again = [pool.submit(list, streamed(prompts[0], max_tokens=30, cache_salt=salt)) for salt in "ab"]
        assert eventually(lambda: [reply.result() for reply in again if reply.done()]) == [replies[0]]
        runners[1].resume()
        assert [reply.result() for reply in again] == [replies[0]] * 2

        everyone = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0 and all(map(is_gone, everyone))
        assert len(list(copies.iterdir())) == 1  # of the replica that was killed

    with local_llm(checkpoint(), enable_lora=True, max_seq_len=512) as llm:
        assert replies == [logprobs_of(llm, prompt, 30) for prompt in prompts]
        assert tuned == logprobs_of(llm, prompts[0], 5, lora_request=LoRARequest("tuned", 1, adapter)) != replies[0][:5]


@pytest.mark.soak
def test_replicas_of_several_ranks_die_with_their_router(checkpoint):
    with Server(checkpoint(), "--dp_size", 2, "--pp_size", 2) as server:
        assert server.complete(prompt="Hi", max_tokens=3).status_code == 200
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        assert len(everyone) == 6
        server.process.kill()
        eventually(lambda: all(map(is_gone, everyone)))


@pytest.mark.soak
def test_a_frozen_replica_is_replaced_and_sigterm_lets_a_stream_finish(checkpoint):
    with Server(checkpoint(), "-dp", 2) as server, ThreadPoolExecutor(2) as pool:
        frozen = replicas_of(server)[0]
        frozen.suspend()
        bodies = [SAMPLED | {"prompt": "Hi", "max_tokens": 8, "cache_salt": salt} for salt in "ab"]
        one, other = pool.map(lambda body: server.complete(**body).json()["choices"], bodies)
        assert one == other and server.metric("router_resumed") == 1
        eventually(lambda: is_gone(frozen) and loads(server) == [0, 0])

        stream = server.events(prompt="Hi", max_tokens=200, **SAMPLED)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "length" and server.process.wait(60) == 0


@pytest.mark.soak
def test_replicas_embed_as_one_engine_does(checkpoint):
    texts = ["one text", "and another"]
    with Server(checkpoint(), "-dp", 2, "--runner", "pooling") as server:
        data = server.http.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).json()["data"]
    with local_llm(checkpoint(), runner="pooling") as llm:
        expected = [array("f", result.outputs.embedding).tobytes() for result in llm.embed(texts)]
    assert [base64.b64decode(item["embedding"]) for item in data] == expected


@pytest.mark.soak
def test_a_replica_that_cannot_start_stops_the_server_with_its_error(tmp_path):
    (tmp_path / "config.json").write_text("{")
    ended = subprocess.run([COMMAND, "serve", tmp_path, "-dp", "2", "--port", "0"], capture_output=True, text=True)
    assert ended.returncode == 1 and "config.json" in ended.stderr and "Traceback" not in ended.stderr


def runtime(server=None, **options):
    config = parse_options(EngineConfig, {"model": "any", "data_parallel_size": 2}, options)
    return replicas.ReplicasRuntime(config, ServerConfig(**server or {}))


@pytest.mark.parametrize(
    "options",
    [
        {"enable_weight_updates": True},
        {"cache_transceiver_config": {"backend": "DEFAULT"}},
        {"orchestrator_type": "ray"},
        {"trace": "trace.json"},
        {"enable_iter_perf_stats": True},
        {"server": {"allow_runtime_lora_updating": True}},
        {"server": {"server_role": "CONTEXT"}},
    ],
)
def test_what_needs_one_engine_is_refused_by_name(options):
    (name,) = options.get("server", options)
    with pytest.raises(ConfigError, match=f"cannot be combined with {name}; "):
        runtime(**options)


def test_python_has_no_replicas():
    with pytest.raises(ConfigError, match="only with `actors-engine serve`"):
        LLM("any", data_parallel_size=2)


def test_each_replica_has_its_share_of_the_host(monkeypatch):
    monkeypatch.setattr(replicas, "usable_cores", lambda: 13)
    monkeypatch.setattr(replicas, "free_memory", lambda: 1000)
    starts = runtime(tp_size=2)._starts
    assert [(start.config.num_threads, start.share) for start in starts] == [
        (3, HostShare(at, 2, 500)) for at in (0, 1)
    ]

    with mock.patch.dict("os.environ"):
        starts[1].share.pass_to_children()
        assert loading.StageLoader._host_share(SimpleNamespace(_world=SimpleNamespace(on_this_host=2))) == 250

    ranks = [SimpleNamespace(devices_needed=2, device_index=index) for index in (0, 1)]
    assert [loading._choose_gpu(rank, start.share, 4) for start in starts for rank in ranks] == [0, 1, 2, 3]
    with pytest.raises(ConfigError, match="has 3 visible ones; lower it to 1"):
        loading._choose_gpu(ranks[0], starts[0].share, 3)
