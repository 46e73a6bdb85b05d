"""Grammar workers on a fake back end, whose masks are a hash of the tokens so far."""

import math
from collections import Counter

import numpy as np
import trio

from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.actors.grammar.compiler import compile_or_refuse
from actors_engine.actors.grammar.matcher import Matchers
from actors_engine.protocol import messages as m
from actors_engine.protocol.messages import grammar as g

from .scenario import FATAL, UNSOUND, VOCAB

VOCABULARY = g.Vocabulary("", VOCAB, (0,))


class Crash(BaseException):
    """Takes the worker down with it."""


class HashMatcher:
    def __init__(self, state, fatal):
        self.state = state
        self.fatal = fatal

    def copy(self):
        return HashMatcher(self.state, self.fatal)

    def consume(self, token):
        if self.fatal:
            raise Crash
        if not self._bits() >> token & 1:
            raise GrammarError("a token that the mask forbade")
        self.state = hash((self.state, token))

    def allowed(self):
        return np.frombuffer(self._bits().to_bytes(4, "little"), np.uint8).copy()

    def is_complete(self):
        return self.state % 3 == 0

    def _bits(self):
        return 0 if self.state % 23 == 0 else self.state >> 8 & 2**VOCAB - 1


class HashBackend:
    def compile(self, grammar):
        if grammar.text == UNSOUND:
            raise GrammarError("unsound")
        return grammar.text

    def load(self, compiled):
        return HashMatcher(hash((*compiled.encode(),)), compiled == FATAL)


def plain_masks(submit):
    """Send it each token (None at first), and it yields the next mask."""
    matchers = Matchers(HashBackend(), VOCABULARY)
    matchers.load(g.Compiled(0, submit.grammar.text))
    feed = g.Feed(0, submit.generated, g.Opening(0, submit.task.sampling.stop_tokens))
    while True:
        token = yield matchers.advance(g.Advance((feed,), (), ())).masks[0]
        feed = g.Feed(0, (token,), None)


class SimulatedGrammarWorker:
    """The host of the compiler or of the matcher."""

    def __init__(self, rng, history: Counter):
        self.rng = rng
        self.history = history
        self.scope = trio.CancelScope()
        self.frozen = False
        self.compile_seconds = [0.001, 0.05, 3]
        self.mask_seconds = [0.0005] * 12 + [0.02, 0.5]

    def inject(self, kind):
        self.history[f"grammar worker: {kind}"] += 1
        self.frozen = kind == "freeze"
        if kind == "die":
            self.scope.cancel()

    async def host(self, inbox, post):
        async with trio.open_nursery() as nursery:
            async for message in inbox:
                if isinstance(message, m.Spawn):
                    orders, unread = trio.open_memory_channel(math.inf)
                    self.scope = trio.CancelScope()
                    self.frozen = False
                    nursery.start_soon(self._live, message.epoch, self.scope, unread, post)
                elif isinstance(message, m.Kill):
                    assert self.frozen or self.scope.cancel_called, "a healthy grammar worker was killed"
                    self.scope.cancel()
                else:
                    orders.send_nowait(message)

    async def _live(self, epoch, scope, orders, post):
        matchers = Matchers(HashBackend(), VOCABULARY)

        async def answer(seconds, work, *arguments):
            await trio.sleep(self.rng.choice(seconds))
            if self.frozen:
                await trio.sleep_forever()
            try:
                await post(m.Address.GUIDE, m.Incoming(epoch, work(*arguments)))
            except Crash:
                scope.cancel()

        with scope:
            async with trio.open_nursery() as nursery:
                async for order in orders:
                    if isinstance(order, g.Compile):
                        nursery.start_soon(answer, self.compile_seconds, compile_or_refuse, HashBackend(), order)
                    elif isinstance(order, g.Compiled):
                        nursery.start_soon(answer, [0.001, 0.05], matchers.load, order)
                    else:
                        await answer(self.mask_seconds, matchers.advance, order)
        await post(m.Address.GUIDE, m.Incoming(epoch, m.Exited("it died")))
