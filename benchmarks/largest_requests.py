"""What the largest request of each kind costs the front process, and a stream beside it.

Each kind gets a new server, on a very small model with SmolLM2's tokenizer, so that the front's share is not hidden.
"""

import contextlib
import http.client
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from request_kinds import KINDS, Kind
from servers import ENGINE, engine_command, running

MAX_HELD_SECONDS = 0.1
MAX_ADDED_MB = 500
MAX_GROWTH = 12
ROUNDS = 3
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 131072,
    "eos_token_id": 2,
}
FLAGS = "--load_format", "dummy", "--tokenizer", TOKENIZER, "--num_threads", "1", "--max_attention_window", "64"
STREAM = json.dumps({"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True, "priority": 1})


class Cost(NamedTuple):
    status: int
    held_seconds: float
    gap_seconds: float
    added_mb: float
    cpu_seconds: float
    growth: float

    @property
    def is_within_bounds(self) -> bool:
        is_linear = self.growth <= MAX_GROWTH
        return self.held_seconds <= MAX_HELD_SECONDS and self.added_mb <= MAX_ADDED_MB and is_linear


def send(port: int, route: str, body: bytes) -> int:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, body)
        response = connection.getresponse()
        while response.read(2**20):
            pass
        return response.status


def pings(port: int) -> Generator[None]:
    """The event loop answers these by itself, so the longest wait for one bounds the time that it was held."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while True:
            connection.request("GET", "/v1/models")
            connection.getresponse().read()
            yield
            time.sleep(0.002)


def stream_chunks(port: int) -> Generator[None]:
    while True:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", STREAM)
            response = connection.getresponse()
            while response.read1():
                yield


@contextlib.contextmanager
def timing(events: Generator[None]) -> Iterator[Callable[[], float]]:
    """Follows the events in a thread. Yields a function for the longest time between two of them."""

    def follow() -> None:
        for _ in events:
            times.append(time.perf_counter())
            if enough.is_set():
                break

    next(events)
    times = [time.perf_counter()]
    enough = threading.Event()
    thread = threading.Thread(target=follow)
    thread.start()
    yield lambda: max(later - earlier for earlier, later in itertools.pairwise(times))
    enough.set()
    thread.join()
    events.close()


def megabytes(front: psutil.Process, field: str) -> float:
    lines = Path(f"/proc/{front.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(field))


def cpu_seconds(fronts: Sequence[psutil.Process], requests: Sequence[Callable[[], int]]) -> float:
    clocks = [~front.pid << 3 | 2 for front in fronts]  # as clock_getcpuclockid gives them; /proc's ticks are coarse
    before = sum(map(time.clock_gettime, clocks))
    for request in requests:
        request()
    time.sleep(0.1)  # for the request's memory to be freed
    return sum(map(time.clock_gettime, clocks)) - before


@contextlib.contextmanager
def serving(model: str, through_a_router: bool) -> Iterator[int]:
    def router_command(port: int) -> list[str]:
        file = Path(model, "router.yaml")
        file.write_text(json.dumps({"port": port, "generation_servers": {"urls": [f"127.0.0.1:{server}"]}}))
        return [ENGINE, "disaggregated", "-c", str(file)]

    with (
        running(lambda port: engine_command(model, port, *FLAGS)) as server,
        running(router_command) if through_a_router else contextlib.nullcontext(server) as port,
    ):
        yield port


def measure(model: str, kind: Kind) -> Cost:
    with serving(model, kind.through_a_router) as port:
        fronts = psutil.Process().children()
        largest = partial(send, port, kind.route, kind.body(1))
        tenth = partial(send, port, kind.route, kind.body(0.1))
        send(port, kind.route, kind.body(0.001))  # what is set up once does not count

        for front in fronts:
            Path(f"/proc/{front.pid}/clear_refs").write_text("5")  # resets the peak
        before = sum(megabytes(front, "VmRSS") for front in fronts)
        with timing(pings(port)) as held, timing(stream_chunks(port)) as gap:
            status = largest()
        added = sum(megabytes(front, "VmHWM") for front in fronts) - before

        time.sleep(0.5)  # for the stream to end
        # Ten small ones take about as long as the large one, so a machine's changes of speed strike both alike.
        rounds = [(cpu_seconds(fronts, [largest]), cpu_seconds(fronts, [tenth] * 10) / 10) for _ in range(ROUNDS)]
    cpu = statistics.median(whole for whole, _ in rounds)
    growth = statistics.median(whole / part for whole, part in rounds)
    return Cost(status, held(), gap(), added, cpu, growth)


def main(names: list[str]) -> None:
    print("| Request | Status | Loop held, ms | Stream's gap, ms | Added MB | CPU, s | Against a tenth |")
    print("| --- " * 7 + "|")
    beyond = []
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(MODEL))
        for name in [name for name in KINDS if not names or any(part in name for part in names)]:
            cost = measure(model, KINDS[name])
            print(
                f"| {name} | {cost.status} | {cost.held_seconds * 1000:.0f} | {cost.gap_seconds * 1000:.0f} "
                f"| {cost.added_mb:.0f} | {cost.cpu_seconds:.2f} | {cost.growth:.1f}x |",
                flush=True,
            )
            beyond += [name] * (not cost.is_within_bounds or cost.status != KINDS[name].status)
    raise SystemExit(f"beyond the bounds: {'; '.join(beyond)}" if beyond else None)


if __name__ == "__main__":
    main(sys.argv[1:])
