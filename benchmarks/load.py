"""Fixed work for any OpenAI-compatible server on this machine, sent as `actors-engine bench` sends it.

Prompts are random token ids, fresh on every run so that no earlier run's cache helps. Outputs have a fixed length.
"""

import math
import random
import sys
from typing import NamedTuple

from actors_engine.server.cli.bench.client import Client
from actors_engine.server.cli.bench.report import summarise
from actors_engine.server.cli.bench.workloads import synthetic


class Workload(NamedTuple):
    requests: int
    streams: int
    shared: int  # prompt tokens common to all requests
    unique: int  # prompt tokens that differ between requests
    output: int


HALF_A_CHARACTER = "Failed to parse input"  # how llama.cpp fails a request whose output begins with one
WARM_UP = Workload(requests=1, streams=1, shared=0, unique=16, output=8)
WORKLOADS = {
    "single": Workload(requests=3, streams=1, shared=0, unique=32, output=128),
    "batch": Workload(requests=32, streams=16, shared=0, unique=128, output=128),
    "long": Workload(requests=4, streams=4, shared=0, unique=2048, output=32),
    "prefix": Workload(requests=24, streams=8, shared=1000, unique=24, output=32),
    # Shorter ones, for a model of billions of weights.
    "chat": Workload(requests=1, streams=1, shared=0, unique=16, output=96),
    "crowd": Workload(requests=8, streams=8, shared=0, unique=32, output=48),
    "document": Workload(requests=1, streams=1, shared=0, unique=1024, output=4),
}


def seconds_for(work: Workload, port: int) -> float:
    _run(WARM_UP, port)
    return _run(work, port)


def _run(work: Workload, port: int, tries: int = 3) -> float:
    client = Client(f"127.0.0.1:{port}")
    rng = random.Random()
    requests = synthetic(work.requests, work.shared, work.unique, work.output, True, rng)
    summary = summarise(client.run("any", requests, math.inf, work.streams, rng))
    if summary["failed"] and tries > 1 and all(HALF_A_CHARACTER in error for error in summary["errors"]):
        print(f"Again with other prompts, as port {port} failed: {summary['errors']}", file=sys.stderr)
        return _run(work, port, tries - 1)
    asked = work.requests * (work.shared + work.unique), work.requests * work.output
    if (summary["prompt_tokens"], summary["output_tokens"]) != asked:
        raise SystemExit(f"asked for {asked} tokens in and out, but the server did other work: {summary}")
    return float(summary["seconds"])
