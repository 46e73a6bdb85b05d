"""How the runner reads its messages: which are queued for the step loop, and which are handled as they arrive."""

import contextlib
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ...protocol import messages as m
from .wire import ParentConnection
from .worker import start_thread

SendReply = Callable[[m.ReplyBody], None]
Handler = Callable[[Any, SendReply], None]  # takes a message, or the body of a request
StepLoopWork = m.Step | m.StepDone | m.Reload
Masks = dict[int, tuple[bytes, ...]]


class RunnerInbox:
    """Takes requests out of their envelopes, and gives each a function that sends its reply in one."""

    def __init__(self, parent: ParentConnection) -> None:
        self._parent = parent
        self._receive: Callable[[], m.Message] = parent.receive
        self._steps: deque[tuple[StepLoopWork, SendReply]] = deque()
        self._masks: dict[int, Masks] = {}  # by step
        self._processed: dict[int, dict[int, bytes]] = {}  # likewise
        # These run on the step loop's thread, when it looks for its next step or for masks.
        self.handlers: dict[type[m.Message], Handler] = {
            m.Step: self._queue_step,
            m.StepDone: self._queue_step,
            m.Reload: self._queue_step,
            m.Sample: self._keep_masks,
            m.ProcessedLogits: self._keep_processed,
        }
        # These cannot wait for the step that is running. They need `read_in_background`.
        self.urgent_handlers: dict[type[m.Message], Handler] = {}

    def next_step(self) -> tuple[StepLoopWork, SendReply]:
        """A `StepDone` brings the tokens of the last pipeline stage to an earlier one."""
        while not self._steps:
            self._handle(self._receive(), self.handlers)
        return self._steps.popleft()

    def masks_of(self, step: int) -> Masks:
        while step not in self._masks:
            self._handle(self._receive(), self.handlers)
        return self._masks.pop(step)

    def have_processed(self, raw: m.RawLogits) -> dict[int, bytes]:
        self._parent.send(raw)
        while raw.step not in self._processed:
            self._handle(self._receive(), self.handlers)
        return self._processed.pop(raw.step)

    def read_in_background(self) -> None:
        """From now on a thread reads the connection, handles what is urgent, and passes on the rest."""
        unhandled: SimpleQueue[m.Message | None] = SimpleQueue()

        def read() -> None:
            with contextlib.suppress(ConnectionError):
                while True:
                    message = self._parent.receive()
                    if type(_body_of(message)) in self.urgent_handlers:
                        self._handle(message, self.urgent_handlers)
                    else:
                        unhandled.put(message)
            unhandled.put(None)

        def receive() -> m.Message:
            if (message := unhandled.get()) is None:
                raise ConnectionResetError("the parent is gone")
            return message

        self._receive = receive
        start_thread("inbox", read)

    def _handle(self, message: m.Message, handlers: dict[type[m.Message], Handler]) -> None:
        def send_reply(reply: m.ReplyBody) -> None:
            assert isinstance(message, m.RunnerRequest)
            self._parent.send(m.RunnerReply(message.id, reply))

        body = _body_of(message)
        handlers[type(body)](body, send_reply)

    def _queue_step(self, step: StepLoopWork, send_reply: SendReply) -> None:
        self._steps.append((step, send_reply))

    def _keep_masks(self, sample: m.Sample, _send_reply: SendReply) -> None:
        self._masks[sample.step] = sample.masks

    def _keep_processed(self, processed: m.ProcessedLogits, _send_reply: SendReply) -> None:
        self._processed[processed.step] = processed.rows


def _body_of(message: m.Message) -> m.Message:
    return message.body if isinstance(message, m.RunnerRequest) else message
