"""The actor that has the callers' logits processors called, exactly once for each token.

A result is kept until its token has been generated. So a row that is computed again, after a preemption, a runner's
loss or a late answer, gets the same result without another call.
"""

import math
from dataclasses import dataclass

import trio

from ..protocol import messages as m
from ..protocol.errors import GenerationError
from ..protocol.marks import Mark
from ..protocol.messages import Address, Ending
from .core import Core, Inbox, Post

# How long a step waits for its processors, from when it has the logits. They share the GIL, so each adds a little.
WAIT = 0.02
WAIT_FOR_EACH = 0.002
WAIT_ALONE = 0.25  # while the engine has no other sequence


@dataclass(eq=False)
class ProcessedSequence:
    submit: m.Submit
    tokens: list[int]
    result: bytes | None = None  # for the token after them
    late_at: float | None = None  # while a call is under way
    is_slow: bool = False  # its last call was late, so steps that others need do not wait for the next
    awaited: bool = False  # the scheduler holds the sequence back until the call has returned


class Processors(Core):
    def __init__(self) -> None:
        super().__init__()
        self.sequences: dict[int, ProcessedSequence] = {}
        # A step's question and its logits come by different ways, in either order.
        self._wanted: m.MasksWanted | None = None
        self._raw: m.RawLogits | None = None
        self._wait_ends = math.inf
        self._waiting_for: set[int] = set()

    @property
    def deadline(self) -> float:
        return self._wait_ends

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit(sequence):
                self.sequences[sequence] = ProcessedSequence(message, list(message.generated))
            case m.Deltas(deltas):
                for delta in deltas:
                    self._follow(delta)
            case m.MasksWanted():
                self._wanted = message
                self._wait_ends = math.inf
            case m.RawLogits():
                self._raw = message
            case m.ProcessorReturned(sequence) if processed := self.sequences.get(sequence):
                self._on_returned(processed, message)
            case m.AwaitMask(sequence) if processed := self.sequences.get(sequence):
                processed.awaited = True
                self._release(processed)
            case m.ProcessorReturned() | m.AwaitMask() | m.Tick():
                pass
            case _:
                raise TypeError(message)

    def act(self) -> None:
        if self._wanted and self._raw and self._wanted.step == self._raw.step:
            self._call(self._wanted, self._raw)
            self._raw = None
        if self._wait_ends < math.inf and (not self._waiting_for or self.now >= self._wait_ends):
            self._answer_runner()

    def _follow(self, delta: m.Delta) -> None:
        if delta.ending:
            self._close(delta.sequence)
        elif delta.tokens and (processed := self.sequences.get(delta.sequence)):
            processed.tokens += delta.tokens
            processed.result = None

    def _close(self, sequence: int) -> None:
        self.sequences.pop(sequence, None)
        self._waiting_for.discard(sequence)

    def _call(self, wanted: m.MasksWanted, raw: m.RawLogits) -> None:
        late_at = self.now + WAIT + WAIT_FOR_EACH * len(wanted.sequences)
        self._wait_ends = self.now + WAIT_ALONE if wanted.is_alone else late_at
        self._waiting_for = set()
        for sequence in wanted.sequences:
            if not (processed := self.sequences.get(sequence)) or sequence not in raw.rows:
                continue
            if processed.result or processed.late_at is not None:
                self.mark(Mark.PROCESSOR_NOT_CALLED_AGAIN)
            else:
                processed.late_at = late_at
                call = m.CallProcessor(
                    sequence, processed.submit.processor, tuple(processed.tokens), raw.rows[sequence]
                )
                self.send(Address.PROCESSOR_THREADS, call)
            if processed.result:
                continue
            if processed.is_slow and not wanted.is_alone:
                self.mark(Mark.SLOW_PROCESSOR_PASSED_OVER)
            else:
                self._waiting_for.add(sequence)

    def _on_returned(self, processed: ProcessedSequence, returned: m.ProcessorReturned) -> None:
        assert processed.late_at is not None
        if returned.error:
            self.mark(Mark.PROCESSOR_FAILED)
            self.send(Address.SCHEDULER, m.Abort(returned.sequence, Ending("error", returned.error)))
            self._close(returned.sequence)
            return
        processed.result = returned.logits
        processed.is_slow = self.now > processed.late_at
        processed.late_at = None
        self._waiting_for.discard(returned.sequence)
        self._release(processed)

    def _release(self, processed: ProcessedSequence) -> None:
        if processed.awaited and processed.late_at is None:
            processed.awaited = False
            self.send(Address.SCHEDULER, m.MaskReady(processed.submit.sequence))

    def _answer_runner(self) -> None:
        assert self._wanted
        sequences = filter(None, map(self.sequences.get, self._wanted.sequences))
        rows = {processed.submit.sequence: processed.result for processed in sequences if processed.result}
        self.send(Address.SUPERVISOR, m.ProcessedLogits(self._wanted.epoch, self._wanted.step, rows))
        self._wanted = None
        self._wait_ends = math.inf


async def host_processor_threads(inbox: Inbox, post: Post) -> None:
    """Each call has a thread to itself, so one that never returns holds up neither the others nor a shutdown."""
    unlimited = trio.CapacityLimiter(math.inf)

    async def run(call: m.CallProcessor) -> None:
        try:
            logits = await trio.to_thread.run_sync(
                call.processor, call.generated, call.logits, abandon_on_cancel=True, limiter=unlimited
            )
            returned = m.ProcessorReturned(call.sequence, logits)
        except (GenerationError, RuntimeError) as error:  # the latter if no thread can be started
            returned = m.ProcessorReturned(call.sequence, error=str(error))
        await post(Address.PROCESSORS, returned)

    async with trio.open_nursery() as nursery:
        async for call in inbox:
            assert isinstance(call, m.CallProcessor)
            nursery.start_soon(run, call)
