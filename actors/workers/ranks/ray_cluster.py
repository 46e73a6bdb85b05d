"""Ranks on a Ray cluster. Ray places them and reports their exit. All else goes over a direct connection.

A task on the rank's host calls back, both ends prove a secret that is made for this one start, and the task hands the
connection to a runner's process.
"""

import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import trio

from ....protocol.config.engine import EngineConfig
from ....protocol.errors import ConfigError, first_line
from ...handshake import CHALLENGE_BYTES, RESPONSE_BYTES, SIGNATURE_BYTES, CallerHandshake, ListenerHandshake
from ..process import EXIT_GRACE, KILL_GRACE, RUNNER, OnMessage, WorkerProcess, describe_exit, spawn
from .group import MakeRank

PLACING_TIMEOUT = 60.0
HANDSHAKE_TIMEOUT = 10.0


@contextlib.contextmanager
def on_a_ray_cluster(config: EngineConfig) -> Iterator[MakeRank]:
    """Holds the ranks' places for as long as the engine runs, so that a restart finds them free. Entering blocks."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # or it logs each SIGTERM as a crash
    try:
        import ray
    except ImportError:
        raise ConfigError("orchestrator_type ray needs Ray; install the extra `ray`") from None
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init("auto", logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise ConfigError(f"found no Ray cluster ({first_line(error)}); run `ray start` on this host") from None
            stack.callback(ray.shutdown)
        host = ray.util.get_node_ip_address()
        bundles = _bundles(config, ray.cluster_resources())
        if config.cache_transceiver_config.backend:  # peers look for the leader's blocks at this server's address
            bundles[-1] = bundles[-1] | {f"node:{host}": 0.001}
        placement = ray.util.placement_group(bundles, "PACK")
        stack.callback(ray.util.remove_placement_group, placement)
        if not placement.wait(PLACING_TIMEOUT):
            raise ConfigError(f"the Ray cluster has no room for {config.ranks} ranks now; see `ray status`")
        nodes = ray.util.placement_group_table(placement)["bundles_to_node_id"]
        leader_node = nodes[len(bundles) - 1]
        # A stage's ranks share a host, and the leader's host comes last.
        order = sorted(nodes, key=lambda at: (nodes[at] == leader_node, nodes[at], at))

        def task(at: int) -> Any:
            strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(placement, at)
            needs = {"num_cpus": bundles[at].get("CPU", 0), "num_gpus": bundles[at].get("GPU", 0)}
            return ray.remote(scheduling_strategy=strategy, max_retries=0, **needs)(_run_rank)

        yield lambda rank: RayProcess(ray, task(order[rank]), host)


def _bundles(config: EngineConfig, resources: dict[str, float]) -> list[dict[str, float]]:
    on_gpus = config.device != "cpu" and config.kernels in ("auto", "cuda") and "GPU" in resources
    kind = "GPU" if on_gpus or config.device == "cuda" else "CPU"
    each = 1 if kind == "GPU" else config.num_threads or 1
    if (count := int(resources.get(kind, 0))) < each * config.ranks:
        raise ConfigError(
            f"{config.ranks} ranks need {each * config.ranks} {kind}s, but the Ray cluster has {count}; "
            "add nodes, or lower tp_size or pp_size"
        )
    return [{kind: each}] * config.ranks


class RayProcess(WorkerProcess):
    def __init__(self, ray: Any, task: Any, host: str) -> None:
        super().__init__(RUNNER)
        self._ray = ray
        self._task = task
        self._host = host
        self._secret = secrets.token_hex(32)

    async def run(self, on_message: OnMessage) -> str:
        (listener,) = await trio.open_tcp_listeners(0, host=self._host)
        running = self._task.remote(self._host, listener.socket.getsockname()[1], self._secret)

        async def talk() -> None:
            await self.exchange_messages(await accept_with_proof(listener, self._secret), on_message)
            self._connection_scope.relative_deadline = EXIT_GRACE

        ending = "lost its connection"
        try:
            with self._connection_scope, listener.socket:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(talk)
                    ending = await self._ending(running)
                    self._connection_scope.relative_deadline = EXIT_GRACE  # for its last messages
            return ending
        finally:
            self._ray.cancel(running, force=True)
            with trio.move_on_after(KILL_GRACE, shield=True):
                await self._ending(running)

    async def _ending(self, running: Any) -> str:
        try:
            return describe_exit(await trio.to_thread.run_sync(partial(self._ray.get, running), abandon_on_cancel=True))
        except self._ray.exceptions.RayError as error:
            return f"was lost on the Ray cluster ({first_line(error)})"


async def accept_with_proof(listener: trio.SocketListener, secret: str) -> trio.SocketStream:
    """The first caller that knows the secret. Others cannot hold it up."""

    async def challenge(stream: trio.SocketStream) -> None:
        handshake = ListenerHandshake(secret, "rank")
        response = b""
        try:
            with trio.move_on_after(HANDSHAKE_TIMEOUT), contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(handshake.challenge)
                while (rest := RESPONSE_BYTES - len(response)) and (more := await stream.receive_some(rest)):
                    response += more
                if handshake.accepts(response):
                    await stream.send_all(handshake.confirmation())
                    proven.append(stream)
                    nursery.cancel_scope.cancel()
        finally:
            if stream not in proven:
                stream.socket.close()

    proven: list[trio.SocketStream] = []
    async with listener, trio.open_nursery() as nursery:
        while True:
            nursery.start_soon(challenge, await listener.accept())
    return proven[0]


def connect_with_proof(host: str, port: int, secret: str) -> socket.socket:
    connection = socket.create_connection((host, port))
    handshake = CallerHandshake(secret, "rank")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.sendall(handshake.response(connection.recv(CHALLENGE_BYTES, socket.MSG_WAITALL)))
    if not handshake.accepts(connection.recv(SIGNATURE_BYTES, socket.MSG_WAITALL)):
        connection.close()
        raise ConnectionError(f"{host} port {port} does not know the secret")
    return connection


def _run_rank(host: str, port: int, secret: str) -> int:
    with connect_with_proof(host, port, secret) as connection:
        process = spawn(RUNNER.module, connection)
    return process.wait()
