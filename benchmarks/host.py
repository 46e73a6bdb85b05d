"""Whether the host could keep up with a GPU: the real actors and HTTP server, around a runner that takes no time.

That runner's tokens are the time in milliseconds, so a client can tell how late each one is.
"""

import argparse
import json
import random
import re
import selectors
import socket
import sys
import tempfile
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import trio
from servers import running
from shapes import LLAMA_8B, write_checkpoint

from actors_engine.actors.core import Inbox, Post
from actors_engine.actors.workers.process import HOSTS
from actors_engine.actors.workers.wire import FrameDecoder, frame
from actors_engine.protocol import messages as m
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.protocol.layout import plan_layout
from actors_engine.server.engine.engine_runtime import EngineRuntime
from actors_engine.server.http.serving import serve

STREAMS = 256
CONTEXT = 4096
STEPS = 512
STREAMED_TOKENS = 2048
VOCAB = LLAMA_8B["vocab_size"]


def as_token(seconds: float) -> int:
    return int(1000 * seconds % VOCAB)


class Stopwatch:
    """This thread's CPU time, by name."""

    def __init__(self) -> None:
        self.spent: Counter[str] = Counter()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            began = time.thread_time_ns()
            result = function(*arguments)
            self.spent[name] += time.thread_time_ns() - began
            return result

        return run


class InstantRunner(Stopwatch):
    def __init__(self) -> None:
        super().__init__()
        self.laps: list[Counter[str]] = []  # at each step in which all streams decode
        self._prompts: dict[int, int] = {}

    async def __call__(self, inbox: Inbox, post: Post) -> None:
        decoder = FrameDecoder(m.FromRunner)
        answer = self.timed("runner", self._answer)
        write = self.timed("wire", frame)
        read = self.timed("wire", lambda data: list(decoder.feed(data)))
        async for message in inbox:
            write(message)
            await post(m.Address.SUPERVISOR, m.Incoming(1, *read(answer(message))))

    def _answer(self, message: m.Message) -> bytes:
        if isinstance(message, m.Start):
            return frame(m.Ready(plan_layout(message.model, message.config, 2**39)))
        assert isinstance(message, m.RunnerRequest)
        step = message.body
        assert isinstance(step, m.Step)
        self._prompts |= {join.sequence: len(join.tokens) for join in step.joins}
        token = (as_token(time.monotonic()),)
        sampled = [grant for grant in step.grants if grant.end >= self._prompts[grant.sequence]]
        deltas = tuple(m.Delta(grant.sequence, token) for grant in sampled)
        if len(deltas) == STREAMS:
            self.laps.append(self.spent + Counter(all=time.thread_time_ns()))
        return frame(m.RunnerReply(message.id, m.StepDone(step.step, deltas)))


def runtime_for(folder: str, runner: InstantRunner) -> EngineRuntime:
    config = EngineConfig(model=folder, load_format="dummy", max_batch_size=STREAMS, max_num_tokens=STREAMS * CONTEXT)
    return EngineRuntime(config, hosts={**HOSTS, m.Address.RUNNER: runner})


async def steps(folder: str) -> None:
    runtime = runtime_for(folder, runner := InstantRunner())
    async with runtime.open():
        for address, core in runtime.system.cores.items():
            vars(core)["handle"] = runner.timed(address, core.handle)
        clients = runtime.system.clients
        vars(clients)["_deliver"] = runner.timed("delivery", clients._deliver)
        for _ in range(STREAMS):
            runtime.submit([m.Submit(0, m.Prompt(tuple(random.choices(range(VOCAB), k=CONTEXT))), m.Generate(STEPS))])
        await clients.wait_until_idle()
    costs = {name: spent / (len(runner.laps) - 1) / 1e6 for name, spent in (runner.laps[-1] - runner.laps[0]).items()}
    costs["trio"] = costs.pop("all") - sum(costs.values())
    text = costs.pop("output") + costs.pop("delivery")
    del costs["runner"]
    parts = ", ".join(f"{name} {cost:.2f}" for name, cost in costs.items())
    print(f"A step for {STREAMS} requests of {CONTEXT} tokens: {sum(costs.values()):.2f} ms of scheduling and messages")
    print(f"  ({parts}), and then {text:.2f} ms to make text and hand it to the streams")


def streams(folder: str) -> None:
    """The client only notes when bytes arrive, and reads them afterwards."""
    received: list[list[tuple[float, bytes]]] = [[] for _ in range(STREAMS)]
    with running(lambda port: [sys.executable, __file__, "--serve", folder, str(port)]) as port:
        selector = selectors.DefaultSelector()
        began = time.monotonic()
        for pieces in received:
            body = json.dumps(
                {"prompt": random.sample(range(VOCAB), 32), "max_tokens": STREAMED_TOKENS, "stream": True}
            )
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n{body}".encode())
            selector.register(connection, selectors.EVENT_READ, (connection, pieces))
        while selector.get_map():
            for key, _ in selector.select():
                connection, pieces = key.data
                pieces.append((time.monotonic(), connection.recv(2**16)))
                if not pieces[-1][1]:
                    selector.unregister(connection)
                    connection.close()
        seconds = time.monotonic() - began
    delays = [delay for pieces in received for delay in delays_of(pieces)]
    if len(delays) != STREAMS * STREAMED_TOKENS:
        raise SystemExit(f"{len(delays)} tokens arrived, of {STREAMS * STREAMED_TOKENS}")
    median, p99, most = np.percentile(delays, [50, 99, 100])
    print(f"{STREAMS} HTTP streams: {len(delays) / seconds:,.0f} tokens/s;", end=" ")
    print(f"delay {median:.0f} ms at the median, {p99:.0f} ms at 99%, {most:.0f} ms at most")


def delays_of(pieces: list[tuple[float, bytes]]) -> list[int]:
    ends = list(accumulate(len(data) for _, data in pieces))
    return [
        (as_token(pieces[bisect_left(ends, text.end())][0]) - int(token)) % VOCAB
        for text in re.finditer(rb'"text":"([ \d]*)"', b"".join(data for _, data in pieces))
        for token in text[1].split()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    if served := parser.parse_args().serve:
        trio.run(serve, runtime_for(served[0], InstantRunner()), ServerConfig(port=int(served[1])))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, LLAMA_8B)
        trio.run(steps, folder)
        streams(folder)


if __name__ == "__main__":
    main()
