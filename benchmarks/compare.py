"""`make bench`: the same workloads on this engine and on llama.cpp, in turns, over HTTP."""

import argparse
import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import llama_cpp
from llvmlite import binding
from load import WORKLOADS, seconds_for


def engine_command(model: str, port: int) -> list[str]:
    return [str(Path(sys.executable).with_name("actors-engine")), "serve", model, "--port", str(port)]


@contextlib.contextmanager
def running(command: Callable[[int], list[str]]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(command(port), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                if server.poll() is not None:
                    raise SystemExit(f"{server.args!r} exited with status {server.returncode}")
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 on the hub")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    contestants = {"actors-engine": partial(engine_command, arguments.model)} | {
        f"llama.cpp {kind}": partial(llama_cpp.command, arguments.model, kind) for kind in ("f16", "bf16")
    }

    print(f"{arguments.model} on {binding.get_host_cpu_name()}; seconds, best (worst) of {arguments.rounds}\n")
    print(f"| Workload | {' | '.join(contestants)} | Ratio to the faster |\n|{' --- |' * (len(contestants) + 2)}")
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(running(command)) for command in contestants.values()]
        for name in arguments.workloads:
            rounds = [[seconds_for(WORKLOADS[name], port) for port in ports] for _ in range(arguments.rounds)]
            ours, *peers = times = list(zip(*rounds, strict=True))
            cells = " | ".join(f"{min(own):.1f} ({max(own):.1f})" for own in times)
            print(f"| `{name}` | {cells} | {min(map(min, peers)) / min(ours):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
