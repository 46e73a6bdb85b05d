"""The real model under mixed load for a long time. Its weights are updated again and again, and workers are killed."""

import contextlib
import itertools
import os
import random
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from actors_engine import SamplingParams
from actors_engine.server.engine.guided import GuidedDecodingParams
from support import SMOLLM
from support.adapters import edited, write_adapter
from support.local import PLAINEST, generate
from support.processes import Server, eventually, worker_of
from support.updates import trained_copy

MINUTES = float(os.environ.get("MINUTES", 30))
MIN_MINUTES = 10  # the last runner must live for three samples of its memory
OPENINGS = (
    "The harbour log lists each ship, its cargo and its master. " * 4,
    "def total(rows):\n    return sum(rows)\n\n" * 4,
)
ENDINGS = "Say that again:", "As JSON:", "In short,"
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 20}}, "required": ["name"]}
STYLES = {}, {"temperature": 0.8, "seed": 1}, {"guided_json": SCHEMA}, {"guided_regex": "( [a-z]{2,8}){1,9}"}
ORDERS = [(opening + ending, style) for opening, ending, style in itertools.product(OPENINGS, ENDINGS, STYLES)]
VICTIMS = "runner", "grammar.matcher", "runner", "grammar.compiler"
LATER_VICTIMS = "grammar.matcher", "grammar.compiler"  # a leak would show only in a runner that lives long
MAX_GROWTH = {"front": 1.03, "last runner": 1.01}  # each is about 5 MiB
BASE = "base"
ADAPTERS = "first", "second", "third"  # one more than there are slots


def plainest(model):
    def params(style):
        guided = {name.removeprefix("guided_"): value for name, value in style.items() if name.startswith("guided_")}
        settings = {"guided_decoding": GuidedDecodingParams(**guided)} if guided else style
        return SamplingParams(max_tokens=24, logprobs=0, **settings)

    outputs = generate(model, [(text, params(style)) for text, style in ORDERS], **PLAINEST).outputs
    return [
        [scores[token].logprob for token, scores in zip(output.token_ids, output.logprobs, strict=True)]
        for (output,) in outputs
    ]


class Weights:
    """Two sets of weights that take turns, the adapters, and the logprobs that each combination should give."""

    def __init__(self, root):
        original = Path(huggingface_hub.snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))
        self.folders = original, trained_copy(original, root / "trained")
        self.adapters = {
            name: write_adapter(original, root / name, seed, strength=0.01) for seed, name in enumerate(ADAPTERS)
        }
        self.expected = {}
        for parity, folder in enumerate(self.folders):
            self.expected[parity, BASE] = plainest(folder)
            for name, adapter in self.adapters.items():
                as_model = edited(adapter, root / f"{name}-{parity}", base_model_name_or_path=str(folder))
                self.expected[parity, name] = plainest(as_model)
        assert len({tuple(logprobs[0]) for logprobs in self.expected.values()}) == len(self.expected)
        self.version = 0

    @property
    def are_trained(self):
        return self.version % 2 == 1

    def flags(self):
        modules = [word for name, folder in self.adapters.items() for word in ("--lora_modules", f"{name}={folder}")]
        return "--served_model_name", BASE, "--enable_weight_updates", "--max_loras", 2, "--max_lora_rank", 4, *modules

    def update(self, server):
        self.version += 1
        reply = server.http.post("/update_weights_from_disk", json={"model_path": str(self.folders[self.version % 2])})
        assert reply.status_code == 200, reply.text


def victims(halfway):
    for victim in itertools.cycle(VICTIMS):
        if time.monotonic() > halfway:
            break
        yield victim
    yield from itertools.cycle(LATER_VICTIMS)


@contextlib.contextmanager
def at_rest(server, weights):
    """An update empties the runner's recordings and buffers, whose size otherwise depends on the recent load."""
    server.http.post("/pause", params={"mode": "wait"}).raise_for_status()
    weights.update(server)
    yield
    server.http.post("/resume").raise_for_status()


def early_and_late(megabytes):
    third = len(megabytes) // 3
    return statistics.median(megabytes[:third]), statistics.median(megabytes[-third:])


@pytest.mark.soak
def test_nothing_fails_changes_or_leaks(tmp_path, capsys):
    def client(seed):
        rng = random.Random(seed)
        counts = Counter()
        while time.monotonic() < until:
            at = rng.randrange(len(ORDERS))
            model = rng.choice([BASE, *ADAPTERS])
            patience = rng.choice([None, None, None, rng.randint(1, 4)])
            prompt, style = ORDERS[at]
            body = {"model": model, "prompt": prompt, "temperature": 0, "cache_salt": str(rng.randrange(2))} | style
            events = itertools.islice(server.events(max_tokens=24, logprobs=0, **body), patience)
            choices = [event["choices"][0] for event in events]
            heard = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
            if patience:  # a stream names its version only at its end
                assert heard in [weights.expected[parity, model][at][: len(heard)] for parity in (0, 1)]
            else:
                assert heard == weights.expected[int(choices[-1]["weight_version"]) % 2, model][at]
            counts.update({"cancelled" if patience else "finished": 1, "tokens": len(heard)})
        return counts

    def goes_on_after_half_a_minute():
        time.sleep(max(min(30, until - time.monotonic()), 0))
        return time.monotonic() < until and not any(future.done() for future in clients)

    assert MINUTES >= MIN_MINUTES, "a shorter run could not show a leak"
    weights = Weights(tmp_path)
    megabytes = defaultdict(list)  # by process
    kills = 0
    with (
        Server(SMOLLM, "--decoding_type", "NGram", "--kv_cache_max_tokens", 1024, *weights.flags()) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        front = psutil.Process(server.process.pid)
        weights.update(server)  # so that each kill falls on the trained weights, which a new runner could lose
        until = time.monotonic() + 60 * MINUTES
        clients = [pool.submit(client, seed) for seed in range(8)]
        for victim in victims(halfway=until - 30 * MINUTES):
            if not goes_on_after_half_a_minute():
                break
            weights.update(server)
            if not goes_on_after_half_a_minute():
                break
            runner = server.runner
            with at_rest(server, weights):
                for process in (front, runner):
                    megabytes[process.pid].append(process.memory_info().rss / 2**20)
            time.sleep(2)  # so that the kill strikes running requests
            assert weights.are_trained
            eventually(lambda victim=victim: worker_of(victim, front.pid)).kill()
            kills += 1
        counts = sum((future.result() for future in clients), Counter())
        eventually(lambda: not server.metric("kv_cache_utilization"))
        cache = server.http.get("/metrics").json()[-1]["kvCacheStats"]
        assert cache["freeNumBlocks"] == cache["maxNumBlocks"]
        names = "runner_restarts", "prompt_cached_tokens", "spec_decode_num_accepted_tokens"
        metrics = {name: server.metric(name) for name in names}
    samples = {"front": megabytes[front.pid], "last runner": megabytes[runner.pid]}
    with capsys.disabled():
        print(f"\n{dict(counts)}, {weights.version} updates, {kills} kills, {metrics}")
        for name, taken in samples.items():
            print(f"{name}: MiB early and late: {early_and_late(taken)}; by the minute: {[*map(round, taken)]}")
    assert all(metrics.values())
    for name, taken in samples.items():
        early, late = early_and_late(taken)
        assert late < early * MAX_GROWTH[name], name
