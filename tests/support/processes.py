"""The installed command, as a user would run it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

COMMAND = str(Path(sys.executable).with_name("actors-engine"))


def eventually(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def runner_of(pid=None):
    return worker_of("runner", pid)


def worker_of(module, pid=None):
    return next(workers_of(module, pid), None)


def workers_of(module, pid=None, recursive=False):
    for child in psutil.Process(pid or os.getpid()).children(recursive):
        with contextlib.suppress(psutil.Error):
            if any(word.startswith("actors_engine.actors.") and word.endswith(module) for word in child.cmdline()):
                yield child


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, model, *flags, **surroundings):
        port = free_port()  # one thread, as more would only spin against the other tests
        self._launch(port, ["serve", model, "--port", port, "--num_threads", 1, *flags], **surroundings)

    def _launch(self, port, arguments, descriptors=None, stderr=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self._arguments = arguments
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        limit = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"] if descriptors else []
        self.process = subprocess.Popen([*limit, COMMAND, *map(str, arguments)], stderr=stderr or self._log)
        self.http = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None)
        )

    def restart(self):
        self.__exit__()
        self._launch(self.port, self._arguments)
        return self.__enter__()

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or self.health() == 200, 180, pause=0.15)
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
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    @property
    def runner(self):
        return runner_of(self.process.pid)

    def health(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code

    def metric(self, name):
        lines = self.http.get("/prometheus/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if re.match(f"trtllm_{name}(_total)?{{", line))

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
        content = json.dumps(body)
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        return connection


class Router(Server):
    def __init__(self, path, context, generation, **options):
        servers = {"context_servers": context, "generation_servers": generation}
        sections = {
            name: {"urls": [f"127.0.0.1:{member.port}" for member in listed]} for name, listed in servers.items()
        }
        port = free_port()
        path.write_text(json.dumps({"hostname": "127.0.0.1", "port": port} | sections | options))
        self._launch(port, ["disaggregated", "-c", path])


@contextlib.contextmanager
def side_by_side(*servers):
    """They have all been started, so all must be ended, even if the first never comes up."""
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.push(server)
        yield [server.__enter__() for server in servers]
