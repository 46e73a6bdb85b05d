import trio
import trio.testing

from actors_engine.actors.clients import Stream, merge
from actors_engine.protocol.messages import Delta
from actors_engine.protocol.reply_events import CallEnd, CallStart, ThoughtDelta


async def test_a_reader_waits_for_its_turn_even_if_tokens_have_gathered():
    stream, read = Stream([0], lambda _: None), []

    async def read_once():
        read.extend(await anext(stream))

    assert [stream.put(Delta(0, (token,))) for token in (1, 2)] == [True, False]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_once)
        await trio.testing.wait_all_tasks_blocked()
        assert not read
        stream.wake()
    assert read == [(0, Delta(0, (1, 2)))]


def test_deltas_that_have_gathered_are_read_as_one_with_their_text_joined():
    call = (CallStart("f"), CallEnd())
    first = Delta(0, (1,), events=(ThoughtDelta("a"),), thought_tokens=1)
    second = Delta(0, (2,), events=(ThoughtDelta("b"), *call), thought_tokens=2)
    assert merge([first, second]) == Delta(0, (1, 2), events=(ThoughtDelta("ab"), *call), thought_tokens=2)
