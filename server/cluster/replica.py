"""A replica's process: an engine that has no HTTP server, and serves only the router that started it."""

import contextlib
import io
import math
import os
import socket
import sys

import trio

from ...actors.cluster.links import LinkLostError
from ...actors.workers.wire import FrameDecoder, frame
from ...actors.workers.worker import connect_to_parent
from ...protocol.errors import EngineError
from ...protocol.messages import Failed, Message
from ...protocol.messages.cluster import ToServer
from ...protocol.replicas import LinkData, ReplicaUp, StartReplica, StopReplica, ToReplica
from ..cli.log_queue import ServerLog
from ..engine.engine_runtime import EngineRuntime
from ..log import add_field, log
from .endpoint import RouterEndpoint
from .link import Link


class Replica:
    def __init__(self, stream: trio.SocketStream, server_log: ServerLog) -> None:
        self._stream = stream
        self._log = server_log
        self._sending = trio.StrictFIFOLock()
        self._received, self._unread = trio.open_memory_channel[bytes](math.inf)

    async def run(self) -> None:
        """Until the router says so, or is gone."""
        decoder = FrameDecoder(ToReplica)
        async with trio.open_nursery() as nursery:
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in self._stream:
                    for message in decoder.feed(data):
                        match message:
                            case StartReplica():
                                nursery.start_soon(self._serve, message)
                            case LinkData():
                                self._received.send_nowait(message.data)
                            case StopReplica():
                                nursery.cancel_scope.cancel()
            nursery.cancel_scope.cancel()

    async def _serve(self, start: StartReplica) -> None:
        self._set_up_output(start)
        start.share.pass_to_children()
        link = Link(lambda data: self._send(LinkData(data)), self._unread.receive, ToServer)
        with contextlib.suppress(LinkLostError):
            try:
                runtime = EngineRuntime(start.config)
                async with runtime.open(), trio.open_nursery() as nursery:
                    await self._send(ReplicaUp())
                    nursery.start_soon(RouterEndpoint(runtime, start.options).serve, link)
                    await runtime.failed.wait()
                    await self._send(Failed(str(runtime.failure)))
            except EngineError as error:
                await self._send(Failed(str(error)))

    def _set_up_output(self, start: StartReplica) -> None:
        self._log.start(start.options.log_level, start.options.log_format)
        log.addFilter(add_field("replica", start.share.index))
        if start.share.index and isinstance(sys.stderr, io.TextIOWrapper):
            sys.stderr = NoTerminal(sys.stderr.buffer, line_buffering=True)

    async def _send(self, message: Message) -> None:
        try:
            async with self._sending:
                await self._stream.send_all(frame(message))
        except trio.BrokenResourceError:
            raise LinkLostError("the router is gone") from None


class NoTerminal(io.TextIOWrapper):
    """The replicas share one terminal, so only the first draws progress bars on it."""

    def isatty(self) -> bool:
        return False


async def _main(descriptor: int, server_log: ServerLog) -> None:
    connection = trio.socket.from_stdlib_socket(socket.socket(fileno=descriptor))
    await Replica(trio.SocketStream(connection), server_log).run()


if __name__ == "__main__":
    server_log = ServerLog()
    parent = connect_to_parent(ToReplica)
    trio.run(_main, os.dup(parent.fileno()), server_log)
    server_log.flush()
    os._exit(0)  # a download's threads would keep us waiting
