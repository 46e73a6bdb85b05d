"""The image decoder's process. Each image is decoded in a fork of its own, under a deadline and a memory cap.

The parent sends one end of a new connection for each image, and the fork reads the file there and answers there.
"""

import contextlib
import os
import signal
import socket
import warnings
from collections.abc import Callable
from functools import partial

from PIL import Image

from ...protocol.errors import first_line
from ...protocol.messages import ImageTile
from ...protocol.messages.images import Decode, Decoded, Decoding, StartDecoder, Undecodable
from ..workers.wire import ParentConnection
from ..workers.worker import connect_to_parent, die_with_parent, limit_memory
from .files import ImageError, open_upright

Cutter = Callable[[Image.Image], list[str | ImageTile]]
GRACE_SECONDS = 1.0


def decode(file: bytes, cut: Cutter, memory: int) -> Decoded | Undecodable:
    problem = "is damaged"
    try:
        image = open_upright(file)
        problem = "cannot be resized for this model"
        return Decoded(tuple(cut(image)))
    except ImageError as error:
        return Undecodable(str(error))
    except MemoryError:
        return Undecodable(f"needs more than {memory // 2**20} MiB to decode; reduce it")
    except Exception as error:  # Pillow raises many kinds for a broken file
        return Undecodable(f"{problem}: {first_line(error)}")


def _serve_in_a_fork(descriptor: int, start: StartDecoder, cut: Cutter) -> None:
    parent = os.getpid()
    if os.fork():
        os.close(descriptor)
        return
    try:
        die_with_parent(parent)
        limit_memory(start.memory)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash is the client's news, not the log's
        client = ParentConnection(descriptor, Decode)
        request = client.receive()
        client.send(Decoding())
        signal.setitimer(signal.ITIMER_REAL, start.seconds + GRACE_SECONDS)  # the client gives up first, and says why
        client.send(decode(request.file, cut, start.memory))
    finally:
        os._exit(0)


def run(parent: ParentConnection) -> None:
    start: StartDecoder = parent.receive()
    parent.send(Decoding())  # only now may connections follow, since an ordinary read would drop them

    from ...gpu.models.config.vision import load_processor
    from ...gpu.models.registry import vision_spec

    cut = partial(vision_spec(start.vision).cut, load_processor(start.vision))
    Image.MAX_IMAGE_PIXELS = None  # we have a limit of our own
    Image.init()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks need not be waited for
    with socket.socket(fileno=os.dup(parent.fileno())) as connections:
        while descriptors := socket.recv_fds(connections, 1, 1)[1]:
            _serve_in_a_fork(descriptors[0], start, cut)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        run(connect_to_parent(StartDecoder))
    os._exit(0)
