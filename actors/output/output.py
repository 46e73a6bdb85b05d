"""The output actor: the one place where tokens become text, and where stop strings are found."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from ...protocol import messages as m
from ...protocol.marks import Mark
from ...protocol.messages import Address, Ending
from ..core import Core
from .parts import PartReader
from .text import TextCutter

TokenBytes = Callable[[int, bool], bytes]  # of a token, and whether a special one is skipped


@dataclass
class Reply:
    submit: m.Submit
    cutter: TextCutter
    length: int = 0


def _cutter(submit: m.Submit) -> TextCutter:
    if not (grammar := submit.grammar) or not grammar.calls:
        return TextCutter(submit.text)
    return TextCutter(submit.text, PartReader(grammar.thought, grammar.calls, grammar.kind != "text").undecided)


class Output(Core):
    def __init__(self, token_bytes: TokenBytes) -> None:
        super().__init__()
        self._token_bytes = token_bytes
        self.replies: dict[int, Reply] = {}

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Submit():
                self.replies[message.sequence] = Reply(message, _cutter(message))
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
        written = self._add_text(reply, delta) if reply.submit.text.detokenize else delta
        if written.ending:
            del self.replies[delta.sequence]
            if not delta.ending:
                self.send(Address.SCHEDULER, m.Abort(delta.sequence, written.ending))
        return written

    def _add_text(self, reply: Reply, delta: m.Delta) -> m.Delta:
        options = reply.submit.text
        sampling = reply.submit.sampling
        text = ""
        for count, token in enumerate(delta.tokens, 1):
            reply.length += 1
            if options.include_stop or token not in sampling.stop_tokens:
                data = self._token_bytes(token, options.skip_special_tokens)
                text += reply.cutter.push(data, may_stop=reply.length >= sampling.min_tokens)
            if reply.cutter.stopped_by is not None:
                self.mark(Mark.STOP_STRING)
                return structs.replace(delta.cut(count), text=text, ending=Ending("stop", reply.cutter.stopped_by))
        if delta.ending:
            text += reply.cutter.push(b"", may_stop=False, final=True)
        return structs.replace(delta, text=text)
