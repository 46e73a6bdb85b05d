"""A router and its servers in the test's own process. Links are channels; blocks still move over TCP."""

import contextlib
import math

import trio

from actors_engine.protocol.config.router import RouterConfig
from actors_engine.protocol.config.server import ServerConfig
from actors_engine.protocol.messages.cluster import FromServer, ToServer
from actors_engine.server.cluster.endpoint import RouterEndpoint
from actors_engine.server.cluster.link import Link
from actors_engine.server.cluster.router_runtime import RouterRuntime
from actors_engine.server.concurrency import sole_error

from .local import local_runtime


def lender(model, **options):
    return local_runtime(model, **{"cache_transceiver_config": {"backend": "DEFAULT"}, "num_threads": 1} | options)


@contextlib.asynccontextmanager
async def routed(context, generation, secret=None, **routing):
    servers = {f"http://127.0.0.1:{port}": runtime for port, runtime in enumerate([*generation, *context], 1)}

    @contextlib.asynccontextmanager
    async def connect_to_server(url):
        (say, heard), (answer, answered) = (trio.open_memory_channel(math.inf) for _ in range(2))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                RouterEndpoint(servers[url], ServerConfig()).serve, Link(answer.send, heard.receive, ToServer)
            )
            yield Link(say.send, answered.receive, FromServer)
            nursery.cancel_scope.cancel()

    urls = tuple(servers)
    config = RouterConfig(generation_urls=urls[: len(generation)], context_urls=urls[len(generation) :], **routing)
    router = RouterRuntime(config, secret, connect_to_server)
    with sole_error():
        async with contextlib.AsyncExitStack() as stack:
            for runtime in [*servers.values(), router]:
                await stack.enter_async_context(runtime.open())
            yield router


async def all_blocks_return(*runtimes):
    with trio.fail_after(30):
        while any(sum(cache.pool.held) for runtime in runtimes for cache in runtime.system.caches):
            await trio.sleep(0.01)
