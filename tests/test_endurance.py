"""The real model under mixed load for a long time, while a worker is killed every minute."""

import itertools
import os
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from actors_engine import SamplingParams
from actors_engine.server.engine.guided import GuidedDecodingParams
from support import SMOLLM
from support.local import PLAINEST, generate
from support.processes import Server, eventually, worker_of

MINUTES = float(os.environ.get("MINUTES", 30))
OPENINGS = (
    "The harbour log lists each ship, its cargo and its master. " * 4,
    "def total(rows):\n    return sum(rows)\n\n" * 4,
)
ENDINGS = "Say that again:", "As JSON:", "In short,"
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}}, "required": ["name"]}
STYLES = {}, {"temperature": 0.8, "seed": 1}, {"guided_json": SCHEMA}, {"guided_regex": "( [a-z]{2,8}){1,9}"}
ORDERS = [(opening + ending, style) for opening, ending, style in itertools.product(OPENINGS, ENDINGS, STYLES)]
VICTIMS = "runner", "grammar.matcher", "runner", "grammar.compiler"


def plainest():
    def params(style):
        guided = {name.removeprefix("guided_"): value for name, value in style.items() if name.startswith("guided_")}
        settings = {"guided_decoding": GuidedDecodingParams(**guided)} if guided else style
        return SamplingParams(max_tokens=24, logprobs=0, **settings)

    outputs = generate(SMOLLM, [(text, params(style)) for text, style in ORDERS], **PLAINEST).outputs
    return [
        [scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)]
        for (output,) in outputs
    ]


@pytest.mark.soak
def test_nothing_fails_changes_or_leaks(capsys):
    def client(seed):
        rng, counts = random.Random(seed), Counter()
        while time.monotonic() < until:
            at, patience = rng.randrange(len(ORDERS)), rng.choice([None, None, None, rng.randint(1, 4)])
            body = {"prompt": ORDERS[at][0], "temperature": 0, "cache_salt": str(rng.randrange(6))} | ORDERS[at][1]
            events = itertools.islice(server.events(max_tokens=24, logprobs=0, **body), patience)
            heard = [score for event in events for score in event["choices"][0]["logprobs"]["token_logprobs"]]
            assert heard == expected[at][: len(heard) if patience else None]
            counts.update({"cancelled" if patience else "finished": 1, "tokens": len(heard)})
        return counts

    expected, megabytes, kills = plainest(), [], 0
    with (
        Server(SMOLLM, "--decoding_type", "NGram", "--kv_cache_max_tokens", 1024) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        front, until = psutil.Process(server.process.pid), time.monotonic() + 60 * MINUTES
        clients = [pool.submit(client, seed) for seed in range(8)]
        for victim in itertools.cycle(VICTIMS):
            time.sleep(max(min(60, until - time.monotonic()), 0))
            if time.monotonic() >= until or any(future.done() for future in clients):
                break
            megabytes.append([process.memory_info().rss / 2**20 for process in (front, server.runner)])
            eventually(lambda victim=victim: worker_of(victim, front.pid)).kill()
            kills += 1
        counts = sum((future.result() for future in clients), Counter())
        eventually(lambda: not server.metric("kv_cache_utilization"))
        cache = server.http.get("/metrics").json()[-1]["kvCacheStats"]
        assert cache["freeNumBlocks"] == cache["maxNumBlocks"]
        names = "runner_restarts", "prompt_cached_tokens", "spec_decode_num_accepted_tokens"
        metrics = {name: server.metric(name) for name in names}
    third = len(megabytes) // 3
    early, late = (
        [*map(statistics.median, zip(*samples, strict=True))] for samples in (megabytes[:third], megabytes[-third:])
    )
    with capsys.disabled():
        print(f"\n{dict(counts)}, {kills} kills, {metrics}; MiB of front and runner: {early} early, {late} late")
    assert all(metrics.values()) and all(after < before * 1.03 for before, after in zip(early, late, strict=True))
