import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from actors_engine.actors.output.detokenizer import Detokenizer
from actors_engine.actors.output.output import Output
from actors_engine.protocol import messages as m
from actors_engine.protocol.reply_events import TextDelta
from actors_engine.protocol.sampling import Sampling

TEXT = st.text("ab é€😀")
PIECES = st.lists(TEXT.map(str.encode) | st.binary(max_size=2), max_size=6).map(b"".join)


def decode_then_cut(data, stops, include):
    text = data.decode(errors="replace")
    for end in range(len(text) + 1):
        if stop := max((stop for stop in stops if text.endswith(stop, 0, end)), key=len, default=None):
            return text[: end if include else end - len(stop)], stop
    return text, None


@settings(max_examples=500)
@given(
    PIECES, st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=3), st.booleans(), st.sets(st.integers(0, 40))
)
def test_any_tokenisation_gives_the_text_of_decoding_then_cutting(data, stops, include, cuts):
    detokenizer, text, edges = Detokenizer(m.TextOptions(tuple(stops), include)), "", sorted({0, len(data), *cuts})
    for start, end in itertools.pairwise(edges):
        if detokenizer.stopped_by is None:
            text += detokenizer.push(data[start:end])
    if detokenizer.stopped_by is None:
        text += detokenizer.push(b"", final=True)
    assert (text, detokenizer.stopped_by) == decode_then_cut(data, stops, include)


def test_only_half_a_character_or_a_possible_stop_is_held_back():
    detokenizer = Detokenizer(m.TextOptions(("END",)))
    pushed = [detokenizer.push(piece) for piece in (b"a\xc3", b"\xa9 E", b"N", b"x EN", b"D!")]
    assert pushed == ["a", "é ", "", "ENx ", ""]


def test_a_stop_string_does_not_count_before_min_tokens():
    output = Output(lambda token, _: bytes([token]))
    output.handle(m.Submit(7, m.Prompt((1,)), m.Generate(9, Sampling(min_tokens=3)), m.TextOptions((".",))), 0)
    (_, abort), (_, written) = output.handle(m.Deltas((m.Delta(7, tuple(b"a.b.c"), drafted=5, accepted=4),)), 0)
    assert abort == m.Abort(7, m.Ending("stop", "."))
    assert written.deltas == (
        m.Delta(7, tuple(b"a.b."), events=(TextDelta("a.b"),), ending=abort.ending, drafted=3, accepted=3),
    )
