"""The image decoder's process, as the threads that read requests see it. It is started again if it has died."""

import contextlib
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ...protocol.errors import UnavailableError
from ...protocol.messages.images import Decode, Decoded, Decoding, FromDecoder, StartDecoder, Undecodable
from ...protocol.vision import MAX_DECODING_BYTES, MAX_DECODING_SECONDS, Vision
from ..workers.process import spawn
from ..workers.wire import FrameDecoder, frame

WORKER = f"{__package__}.worker"
START_SECONDS = 120.0  # it imports transformers
POLL_SECONDS = 0.1
MAX_AT_ONCE = 4  # images, each of which may take all the memory that it is allowed


class ImageDecoder:
    def __init__(self, vision: Vision, seconds: float = MAX_DECODING_SECONDS, memory: int = MAX_DECODING_BYTES) -> None:
        self._start = StartDecoder(vision, seconds, memory)
        self._starter = ThreadPoolExecutor(1, "image decoder")  # a worker ends with the thread that has started it
        self._turns = threading.Semaphore(MAX_AT_ONCE)
        self._lock = threading.Lock()
        self._is_closed = False
        self._is_listening = False  # whether the worker has said that connections may follow
        self._spawn()

    def __enter__(self) -> "ImageDecoder":
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self.process.kill()  # which ends any wait for it, so the lock comes free
        with self._lock:
            self._stop()
        self._starter.shutdown()

    def decode(self, file: bytes, check_cancelled: Callable[[], None] = lambda: None) -> Decoded | Undecodable:
        """It blocks. Any number of threads may call it."""
        with self._turns:
            for _ in range(2):
                process = self.process
                with contextlib.suppress(OSError):
                    return self._ask(file, check_cancelled)
                self._replace(process)
        raise UnavailableError("the process that decodes images does not answer")

    def _ask(self, file: bytes, check_cancelled: Callable[[], None]) -> Decoded | Undecodable:
        """Raises an OSError if the fault lies in the worker."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._hand_over(theirs)
            ours.settimeout(START_SECONDS)
            ours.sendall(frame(Decode(file)))
            answers = _answers(ours, check_cancelled)
            _next_within(answers, START_SECONDS)
            try:
                answer = _next_within(answers, self._start.seconds)
            except TimeoutError:
                return Undecodable(f"takes more than {self._start.seconds:g} s to decode")
            except ConnectionError:
                return Undecodable(f"crashed the decoder, or needs more than {self._start.memory // 2**20} MiB")
        assert not isinstance(answer, Decoding)
        return answer

    def _hand_over(self, connection: socket.socket) -> None:
        with self._lock:
            if not self._is_listening:
                self._connection.recv(2**8)
                self._is_listening = True
            socket.send_fds(self._connection, [b"."], [connection.fileno()])

    def _spawn(self) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(START_SECONDS)
        self._is_listening = False
        with theirs:
            self.process = self._starter.submit(spawn, WORKER, theirs).result()
            self._connection.sendall(frame(self._start))

    def _stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()

    def _replace(self, failed: "subprocess.Popen[bytes]") -> None:
        with self._lock:
            if self._is_closed:
                raise UnavailableError("the engine has shut down")
            if self.process is failed:  # or else another thread has done it
                self._stop()
                self._spawn()


def _answers(connection: socket.socket, check_cancelled: Callable[[], None]) -> Iterator[FromDecoder | None]:
    """Yields None whenever nothing has come for a while."""
    decoder = FrameDecoder(FromDecoder)
    connection.settimeout(POLL_SECONDS)
    while True:
        check_cancelled()
        try:
            data = connection.recv(2**20)
        except TimeoutError:
            yield None
            continue
        if not data:
            raise ConnectionResetError
        yield from decoder.feed(data)


def _next_within(answers: Iterator[FromDecoder | None], seconds: float) -> FromDecoder:
    deadline = time.monotonic() + seconds
    while (answer := next(answers)) is None:
        if time.monotonic() > deadline:
            raise TimeoutError
    return answer
