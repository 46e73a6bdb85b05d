"""How long a step waits for logits processors."""

import pytest

from actors_engine.actors.processors import WAIT, WAIT_ALONE, WAIT_FOR_EACH, Processors
from actors_engine.protocol import messages as m


def answers(sent):
    return [message.rows for _, message in sent if isinstance(message, m.ProcessedLogits)]


def with_sequences(*sequences):
    actor = Processors()
    for sequence in sequences:
        actor.handle(m.Submit(sequence, m.Prompt((1,)), m.Generate(9), processor="any"), 0)
    return actor


def begin_step(actor, step, now, is_alone=False):
    actor.handle(m.MasksWanted(1, step, tuple(actor.sequences), is_alone), now)
    return actor.handle(m.RawLogits(step, dict.fromkeys(actor.sequences, b"raw")), now)


def test_a_slow_processor_is_waited_for_once_and_again_when_it_has_been_quick():
    actor = with_sequences(1, 2)
    begin_step(actor, 1, 0)
    assert not answers(actor.handle(m.ProcessorReturned(1, b"a"), 0.001))
    assert actor.deadline == WAIT + 2 * WAIT_FOR_EACH
    assert answers(actor.handle(m.Tick(), actor.deadline)) == [{1: b"a"}]
    actor.handle(m.ProcessorReturned(2, b"b"), 1)
    tokens = m.Deltas((m.Delta(1, (5,)), m.Delta(2, (5,))))
    actor.handle(tokens, 1)

    begin_step(actor, 2, 2)
    assert answers(actor.handle(m.ProcessorReturned(1, b"c"), 2.001)) == [{1: b"c"}]
    actor.handle(m.ProcessorReturned(2, b"d"), 2.002)
    actor.handle(tokens, 3)

    begin_step(actor, 3, 4)
    assert not answers(actor.handle(m.ProcessorReturned(1, b"e"), 4.001))
    assert answers(actor.handle(m.ProcessorReturned(2, b"f"), 4.002)) == [{1: b"e", 2: b"f"}]


def test_a_sequence_that_is_alone_is_waited_for_longer():
    actor = with_sequences(1)
    begin_step(actor, 1, 1, is_alone=True)
    assert actor.deadline == pytest.approx(1 + WAIT_ALONE)
