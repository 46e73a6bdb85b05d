"""The real grammar back ends, in the test's own process. As a worker, xgrammar takes seconds to import torch."""

from actors_engine.actors.grammar.compiler import compile_or_refuse
from actors_engine.actors.grammar.loading import load_backend
from actors_engine.actors.grammar.matcher import Matchers
from actors_engine.protocol import messages as m
from actors_engine.protocol.messages import grammar as g


async def host(inbox, post):
    start = await inbox.receive()
    matchers = Matchers(backend := load_backend(start), start.vocabulary)
    async for order in inbox:
        if isinstance(order, g.Compile):
            word = compile_or_refuse(backend, order)
        else:
            word = matchers.load(order) if isinstance(order, g.Compiled) else matchers.advance(order)
        await post(m.Address.GUIDE, m.Incoming(start.epoch, word))


IN_PROCESS = {m.Address.COMPILER: host, m.Address.MATCHER: host}
