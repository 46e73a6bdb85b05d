"""The guide by itself, on a clock that the test moves."""

from actors_engine.actors.grammar.guide import WORKER_TIMEOUT, Guide
from actors_engine.protocol import messages as m
from actors_engine.protocol.constraints import Grammar
from actors_engine.protocol.messages import grammar as g


def test_a_worker_that_stalls_is_reported_by_name():
    guide = Guide("llguidance", lambda: g.Vocabulary("", 8, (0,)))
    guide.handle(m.Submit(1, m.Prompt((1,)), m.Generate(4), grammar=Grammar("regex", "a")), now=0)
    sent = []
    while guide.deadline <= WORKER_TIMEOUT:
        sent += guide.handle(m.Tick(), now=guide.deadline)
    reports = [message.cause for address, message in sent if address is m.Address.CLIENTS]
    assert reports == ["the grammar compiler did not answer in time"]
