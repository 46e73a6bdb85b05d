"""The worker that reads a model's config, and then exits. It needs transformers' classes, which import torch."""

import contextlib
import os
import socket
import subprocess

from ...protocol import messages as m
from ...protocol.errors import ConfigError, EngineError
from ...protocol.messages.config_reader import ConfigRead, ReadConfig
from ...protocol.model_info import ModelInfo
from .process import EXIT_GRACE, describe_exit, spawn
from .wire import FrameDecoder, frame
from .worker import connect_to_parent

TIMEOUT = 600.0  # seconds; a first import of torch from a network drive can take minutes


def run_config_reader(request: ReadConfig) -> ModelInfo:
    """It blocks until the worker has answered."""
    ours, theirs = socket.socketpair()
    with ours:
        try:
            with theirs:
                process = spawn(__name__, theirs)
        except OSError as error:
            raise ConfigError(f"the config reader could not be started: {error}") from None
        try:
            answer = _ask(ours, request)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_GRACE)
        finally:
            process.kill()
            process.wait()
    match answer:
        case ConfigRead(model):
            return model
        case m.Failed(cause):
            raise ConfigError(cause)
        case None:
            cause = describe_exit(process.returncode)
            raise ConfigError(f"the process that reads the config of {request.target.model} {cause}")


def _ask(connection: socket.socket, request: ReadConfig) -> ConfigRead | m.Failed | None:
    """Returns None if the worker has ended without an answer."""
    decoder = FrameDecoder(ConfigRead | m.Failed)
    connection.settimeout(TIMEOUT)
    try:
        connection.sendall(frame(request))
        while data := connection.recv(2**16):
            for answer in decoder.feed(data):
                assert isinstance(answer, ConfigRead | m.Failed)
                return answer
    except TimeoutError:
        return m.Failed(f"the config of {request.target.model} was not read within {TIMEOUT:.0f} seconds")
    except ConnectionError:
        pass
    return None


def main() -> None:
    parent = connect_to_parent(ReadConfig)
    request = parent.receive()

    from ...gpu.models.config.reading import read_config

    try:
        parent.send(ConfigRead(read_config(request)))
    except EngineError as error:
        parent.send(m.Failed(str(error)))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main()
    os._exit(0)  # the parent waits, and shutting torch down takes a while
