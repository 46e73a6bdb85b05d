"""Servers that a benchmark starts and ends."""

import contextlib
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

ENGINE = str(Path(sys.executable).with_name("actors-engine"))


def engine_command(model: str, port: int, *flags: str) -> list[str]:
    return [ENGINE, "serve", model, "--port", str(port), *flags]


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


def seconds_to_start(command: Callable[[int], list[str]]) -> float:
    began = time.perf_counter()
    with running(command):
        return time.perf_counter() - began
