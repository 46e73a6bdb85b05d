"""The HTTP server in the test's own process, for tests that change one of its limits or watch it from within."""

import contextlib
import json
from dataclasses import dataclass

import httpx
import hypercorn
import trio

from actors_engine.protocol.config.server import ServerConfig
from actors_engine.server.api.service import ApiService
from actors_engine.server.http.app import create_app
from actors_engine.server.http.connections import Connections, listen
from actors_engine.server.http.exchanges import ExchangeMiddleware
from actors_engine.server.http.reports import Reporter

from .local import local_runtime


@dataclass
class Served:
    service: ApiService
    port: int
    http: httpx.AsyncClient

    async def connect(self, data=b""):
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        await stream.send_all(data)
        return stream


def request_head(length, more=""):
    return f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def raw_request(**body):
    content = json.dumps(body).encode()
    return request_head(len(content)) + content


@contextlib.asynccontextmanager
async def served(model, most_connections=100, **options):
    runtime = local_runtime(model, num_threads=1, **options)
    async with runtime.open(), serving(runtime, ServerConfig(), most_connections) as server:
        yield server


@contextlib.asynccontextmanager
async def serving(runtime, options, most_connections=100, spans=None):
    """Serves a runtime that is already open."""
    service = ApiService(runtime, options, response_store_size=options.response_store_size)
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    connections = Connections(hypercorn.Config(), most_connections)
    app = ExchangeMiddleware(create_app(service, options), connections, Reporter(service, spans))
    http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    async with http, trio.open_nursery() as nursery:
        nursery.start_soon(connections.serve, app, listener, None, trio.Event())
        yield Served(service, port, http)
        nursery.cancel_scope.cancel()
