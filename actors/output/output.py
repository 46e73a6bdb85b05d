"""The output actor: the one place where tokens become text, stop strings are found, and a reply is parsed."""

from collections.abc import Callable

from msgspec import structs

from ...protocol import messages as m
from ...protocol.formats import FORMATS
from ...protocol.formats.parser import ReplyParser
from ...protocol.formats.thinking import ThoughtTokenCounter
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ...protocol.reply_events import ReplyEvent, TextDelta, join_events
from ..core import Core
from .detokenizer import Detokenizer

TokenBytes = Callable[[int, bool], bytes]  # takes a token, and whether a special one is skipped


class SequenceOutput:
    """Adds the events to one sequence's deltas."""

    def __init__(self, submit: m.Submit, token_bytes: TokenBytes) -> None:
        self._options = submit.text
        self._sampling = submit.task.sampling
        self._token_bytes = token_bytes
        self._length = 0
        self._parser: ReplyParser | None = None
        self._thought_counter: ThoughtTokenCounter | None = None
        if spec := submit.text.reply:
            chat_format = FORMATS[spec.format]
            constrained = bool(submit.grammar and submit.grammar.constrains_answer)
            self._parser = chat_format.parser(spec, constrained)
            self._thought_counter = ThoughtTokenCounter(chat_format.thinking) if spec.thought else None
        self._detokenizer = Detokenizer(submit.text, self._parser)
        self._is_plain_text = not self._parser and not submit.text.stop

    def with_events(self, delta: m.Delta) -> m.Delta:
        """At a stop string, the delta is cut short and gets an ending."""
        if not self._options.detokenize and not self._parser:
            return delta
        if self._is_plain_text and len(delta.tokens) == 1 and not delta.ending:  # the usual step, kept short for speed
            text = self._text_of(delta.tokens[0])
            return structs.replace(delta, events=(TextDelta(text),)) if text else delta
        events: list[ReplyEvent] = []
        for count, token in enumerate(delta.tokens, 1):
            events += self._parse(self._text_of(token))
            if (stop := self._detokenizer.stopped_by) is not None:
                delta = structs.replace(delta.cut(count), ending=Ending("stop", stop))
                break
        if delta.ending:
            is_stopped = self._detokenizer.stopped_by is not None
            rest = "" if is_stopped else self._detokenizer.push(b"", may_stop=False, final=True)
            events += self._parse(rest, final=True)
        joined = tuple(join_events(events) if len(events) > 1 else events)
        if self._thought_counter and self._parser and self._parser.has_thought:
            return structs.replace(delta, events=joined, thought_tokens=self._thought_counter.count)
        return structs.replace(delta, events=joined)

    def _text_of(self, token: int) -> str:
        options = self._options
        self._length += 1
        if self._thought_counter:
            self._thought_counter.add(self._token_bytes(token, True))
        if not options.detokenize or (token in self._sampling.stop_tokens and not options.include_stop):
            return ""
        data = self._token_bytes(token, options.skip_special_tokens)
        return self._detokenizer.push(data, may_stop=self._length >= self._sampling.min_tokens)

    def _parse(self, text: str, final: bool = False) -> list[ReplyEvent]:
        if self._parser:
            return self._parser.feed(text, final)
        return [TextDelta(text)] if text else []

    @property
    def found_stop_string(self) -> bool:
        return self._detokenizer.stopped_by is not None


class Output(Core):
    def __init__(self, token_bytes: TokenBytes) -> None:
        super().__init__()
        self._token_bytes = token_bytes
        self.replies: dict[int, SequenceOutput] = {}  # by sequence

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit():
                self.replies[message.sequence] = SequenceOutput(message, self._token_bytes)
            case m.Deltas(deltas):
                if written := tuple(filter(None, map(self._write, deltas))):
                    self.send(Address.CLIENTS, m.Deltas(written))
            case _:
                raise TypeError(message)

    def _write(self, delta: m.Delta) -> m.Delta | None:
        reply = self.replies.get(delta.sequence)
        if reply is None:  # the scheduler had not yet heard of the stop string
            self.mark(Mark.TOKENS_AFTER_STOP)
            return None
        written = reply.with_events(delta)
        if written.ending:
            del self.replies[delta.sequence]
            if reply.found_stop_string:
                self.mark(Mark.STOP_STRING)
            if not delta.ending:
                self.send(Address.SCHEDULER, m.Abort(delta.sequence, written.ending))
        return written
