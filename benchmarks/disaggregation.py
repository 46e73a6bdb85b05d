"""How fast blocks move, beside a plain socket; and a stream's worst gap under long prompts, beside one server's."""

import argparse
import contextlib
import json
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from servers import ENGINE, engine_command, running

from actors_engine.actors.workers.kv_transport import KvTransport
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.server.cli.bench.client import Client
from actors_engine.server.cli.bench.workloads import synthetic

PAGE_BYTES = 737_280
PAGES = 256  # 8,192 tokens of SmolLM2-135M
BLOCKS = tuple(m.BlockPages(index, 0, (index,)) for index in range(PAGES))
CONFIG = EngineConfig(model="none", cluster_secret="only for this benchmark")
HOST = "127.0.0.1"


class Pool:
    def __init__(self) -> None:
        self.pages = np.ones((PAGES, PAGE_BYTES), np.uint8)

    def read_pages(self, blocks: Sequence[m.BlockPages]) -> Iterator[memoryview]:
        return (self.pages[page].data for block in blocks for page in block.pages)

    write_pages = read_pages


def lend(parent: Connection) -> None:
    """Gives the same bytes both ways, as often as it is asked."""
    pool = Pool()
    kv_transport = KvTransport(pool, CONFIG)
    plain = socket.create_server((HOST, 0))
    parent.send((kv_transport.port, plain.getsockname()[1]))
    while True:
        kv_transport.begin(m.Lend(1, parent.recv(), BLOCKS), lambda _: None)
        with plain.accept()[0] as peer:
            peer.sendall(pool.pages.data.cast("B"))


def transfer(rounds: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    lender = multiprocessing.Process(target=lend, args=[theirs], daemon=True)
    lender.start()
    pool = Pool()
    results = SimpleQueue[m.Transferred]()
    (kv_port, plain_port) = ours.recv()
    kv_transport = KvTransport(pool, CONFIG)
    seconds = []
    for lease in map(str, range(rounds)):
        ours.send(lease)
        began = time.perf_counter()
        with socket.create_connection((HOST, plain_port)) as peer:
            assert peer.recv_into(pool.pages.data.cast("B"), flags=socket.MSG_WAITALL) == pool.pages.size
        between = time.perf_counter()
        kv_transport.begin(m.Pull(1, lease, m.KvSource(HOST, kv_port, lease, 0), BLOCKS), results.put)
        assert results.get().received == pool.pages.size
        seconds.append((between - began, time.perf_counter() - between))
    lender.kill()
    plain, pulled = (pool.pages.size / statistics.median(times) / 1e9 for times in zip(*seconds, strict=True))
    print(f"A plain socket: {plain:.2f} GB/s. A pull: {pulled:.2f} GB/s, or {pulled / plain:.2f}x.\n")


def gaps_under_long_prompts(port: int) -> tuple[float, float, float]:
    """A stream's median and worst gap, and the long prompts' mean time to their first token."""
    client = Client(f"{HOST}:{port}")
    rng = random.Random()
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(client.time, "any", synthetic(1, 0, 32, 400, True, rng)[0])
        time.sleep(1)
        long = [client.time("any", request) for request in synthetic(3, 0, 1024, 2, True, rng)]
    assert not any(timing.error for timing in (stream.result(), *long))
    gaps = [later - earlier for earlier, later in pairwise(stream.result().arrivals)]
    first_token = statistics.mean(timing.arrivals[0] - timing.began for timing in long)
    return statistics.median(gaps), max(gaps), first_token


def gaps(model: str, threads: int, rounds: int) -> None:
    def serve(*flags: str) -> int:
        return stack.enter_context(running(lambda port: engine_command(model, port, *flags)))

    def route(port: int) -> list[str]:
        file.write_text(json.dumps({"hostname": HOST, "port": port} | sections))
        return [ENGINE, "disaggregated", "-c", str(file)]

    with contextlib.ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "router.yaml"
        sections = {
            f"{role}_servers": {"urls": [f"{HOST}:{serve('--server_role', role.upper(), f'--num_threads={threads}')}"]}
            for role in ("context", "generation")
        }
        ports = {"One server": serve(f"--num_threads={2 * threads}"), "Two": stack.enter_context(running(route))}
        results = [[gaps_under_long_prompts(port) for port in ports.values()] for _ in range(rounds)]
    print("| Milliseconds | Median gap | Worst gap | A long prompt's first token |\n| --- | --- | --- | --- |")
    for name, (median_gap, worst_gap, first_token) in zip(ports, np.median(results, axis=0) * 1000, strict=True):
        print(f"| {name} | {median_gap:.0f} | {worst_gap:.0f} | {first_token:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=multiprocessing.cpu_count() // 2, help="for each of the two")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transfer(3 * arguments.rounds)
    gaps(arguments.model, arguments.threads, arguments.rounds)
