"""Fixed work for any OpenAI-compatible server on this machine.

Prompts are random token ids, fresh on every run so that no earlier run's cache helps. Outputs have a fixed length.
"""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Workload(NamedTuple):
    requests: int
    streams: int
    shared: int  # prompt tokens common to all requests
    own: int  # prompt tokens of each request's own
    output: int


WORKLOADS = {
    "single": Workload(requests=3, streams=1, shared=0, own=32, output=128),
    "batch": Workload(requests=32, streams=16, shared=0, own=128, output=128),
    "long": Workload(requests=4, streams=4, shared=0, own=2048, output=32),
    "prefix": Workload(requests=24, streams=8, shared=1000, own=24, output=32),
}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def complete(port: int, prompt: list[int], output: int) -> None:
    """Stream one completion to its end, and check that the server did the work that was asked of it."""
    body = {"prompt": prompt, "max_tokens": output, "temperature": 0, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", "/v1/completions", json.dumps(body | streamed), {"Content-Type": "application/json"})
    response, usage = connection.getresponse(), None
    if response.status != 200:
        raise SystemExit(f"HTTP {response.status}: {response.read()[:300]!r}")
    for line in response:
        if line.startswith(b"data: {"):
            usage = json.loads(line[6:]).get("usage") or usage
    connection.close()
    if not usage or (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), output):
        raise SystemExit(f"asked for {len(prompt)} in and {output} out, but the server did other work: {usage}")


def seconds_for(work: Workload, port: int) -> float:
    complete(port, random_tokens(16), 8)
    shared = random_tokens(work.shared)
    prompts = [shared + random_tokens(work.own) for _ in range(work.requests)]
    start = time.perf_counter()
    with ThreadPoolExecutor(work.streams) as pool:
        list(pool.map(lambda prompt: complete(port, prompt, work.output), prompts))
    return time.perf_counter() - start
