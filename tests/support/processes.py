"""The installed command, as a user would run it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

COMMAND = str(Path(sys.executable).with_name("actors-engine"))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def runner_of(pid=None):
    return worker_of("runner", pid)


def worker_of(module, pid=None):
    for child in psutil.Process(pid or os.getpid()).children():
        with contextlib.suppress(psutil.Error):
            if f"actors_engine.actors.{module}" in child.cmdline():
                return child
    return None


class Server:
    def __init__(self, model, *flags):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        arguments = [COMMAND, "serve", model, "--port", self.port, *flags]
        self.process = subprocess.Popen(list(map(str, arguments)), stderr=self._log)
        self.http = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or self.health() == 200, 180)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.http.close()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    @property
    def runner(self):
        return runner_of(self.process.pid)

    def health(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)

    def events(self, **body):
        with self.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    def raw_request(self, body):
        """A connection that has asked, and reads nothing."""
        content, connection = json.dumps(body), socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        return connection
