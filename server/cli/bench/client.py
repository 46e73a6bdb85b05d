"""Sends the load, and times each stream. Plain threads and http.client use little CPU, which the server may share."""

import contextlib
import http.client
import json
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ....protocol.errors import ConfigError, first_line
from ...engine.progress import request_bar
from .workloads import BenchRequest

READ_TIMEOUT_SECONDS = 600


@dataclass
class RequestTiming:
    began: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that had tokens
    ended: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class Client:
    def __init__(self, url: str, key: str | None = None, chat: bool = False, ignore_eos: bool = True) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise ConfigError(f"{url} is not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError(f"{url} is not an http or https URL")
        self._url = url
        self._chat = chat
        self._ignore_eos = ignore_eos
        self._connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self._base = f"{root}/v1"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def first_model(self) -> str:
        try:
            with self._send("GET", "/models") as response:
                return str(json.load(response)["data"][0]["id"])
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"cannot list the models at {self._url} ({first_line(error)}); check the URL and --api_key"
            ) from None

    def run(
        self, model: str, requests: list[BenchRequest], rate: float, concurrency: int | None, rng: random.Random
    ) -> list[RequestTiming]:
        """Arrivals are a Poisson process. A request's clock starts when it is sent, after any wait for a free slot."""
        free_slots = threading.Semaphore(concurrency or len(requests))
        timings = []
        threads = []

        def send(request: BenchRequest) -> None:
            timings.append(self.time(model, request))
            bar.update()
            free_slots.release()

        due = time.perf_counter()
        with request_bar(len(requests), True) as bar:
            for request in requests:
                time.sleep(max(due - time.perf_counter(), 0))
                free_slots.acquire()
                threads.append(threading.Thread(target=send, args=[request], daemon=True))
                threads[-1].start()
                due += rng.expovariate(rate)
            for thread in threads:
                thread.join()
        return timings

    def time(self, model: str, request: BenchRequest) -> RequestTiming:
        body: dict[str, Any] = {"model": model, "max_tokens": request.max_tokens, "temperature": 0, "stream": True}
        body |= (
            {"messages": [{"role": "user", "content": request.prompt}]} if self._chat else {"prompt": request.prompt}
        )
        body |= {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if self._ignore_eos else {})
        timing = RequestTiming(time.perf_counter())
        try:
            with self._send(
                "POST", "/chat/completions" if self._chat else "/completions", json.dumps(body)
            ) as response:
                _read_stream(response, timing)
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
            timing.error = first_line(error)
        timing.ended = time.perf_counter()
        return timing

    @contextlib.contextmanager
    def _send(self, method: str, path: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(self._connect(*self._address, timeout=READ_TIMEOUT_SECONDS)) as connection:
            connection.request(method, self._base + path, body, self._headers)
            if (response := connection.getresponse()).status != 200:
                raise OSError(f"HTTP {response.status}: {response.read(300).decode(errors='replace')!r}")
            yield response


def _read_stream(response: http.client.HTTPResponse, timing: RequestTiming) -> None:
    finished = False
    for line in response:
        if not line.startswith(b"data:") or b"[DONE]" in line[:13]:
            continue
        now = time.perf_counter()
        chunk = json.loads(line[5:])
        if "error" in chunk:
            raise ValueError(f"the stream failed: {chunk['error']!r:.300}")
        for choice in chunk.get("choices") or ():
            delta_fields = (value for name, value in (choice.get("delta") or {}).items() if name != "role")
            if choice.get("text") or any(delta_fields) or (choice.get("finish_reason") and not timing.arrivals):
                timing.arrivals.append(now)
            finished |= bool(choice.get("finish_reason"))
        if usage := chunk.get("usage"):
            timing.prompt_tokens = usage["prompt_tokens"]
            timing.output_tokens = usage["completion_tokens"]
    if not finished:
        raise ValueError("the stream ended without a finish_reason")
    timing.output_tokens = timing.output_tokens or len(timing.arrivals)  # a server that reports no usage
