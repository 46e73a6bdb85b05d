"""A format that is nothing like the others needs only its classes, and an entry in the list of formats."""

import json
from types import SimpleNamespace

import pytest

from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.protocol.config.server import ChatConfig
from actors_engine.protocol.constraints import Grammar, Thought
from actors_engine.protocol.formats import FORMATS
from actors_engine.protocol.formats.delimited import DelimitedFormat, DelimitedParser, lark_literal
from actors_engine.protocol.formats.template_traits import TemplateTraits
from actors_engine.protocol.formats.thinking import ThinkingSyntax
from actors_engine.protocol.reply_events import ArgumentsDelta, CallEnd, CallStart, TextDelta, ThoughtDelta, join_events
from actors_engine.server.api.bodies import TemplateBody
from actors_engine.server.api.chat.turns import Call, ChatMessage, Function, Turn
from actors_engine.server.api.service import ApiService
from actors_engine.server.engine.tokenizer import Tokenizer
from support import tiny
from support.grammar_writer import Writer


class LinesFormat(DelimitedFormat):
    """Each argument is a line `name=value`, in which a string has no quotes."""

    name = "lines"
    thinking = ThinkingSyntax("[THINK]", "[/THINK]")
    call_markers = ("<call>", "</call>")
    template_traits = TemplateTraits()

    trigger = "<call>"
    openings = ("<call>",)
    header = "NAME\n"
    separator = "</call>\n"
    next_opening = "<call>"
    closing = "</call>"

    def matches(self, template):
        return "<call>" in template

    def arguments_grammar(self, schema, calls, json_rule):
        properties = schema["properties"]
        lines = " ".join(f'{lark_literal(name + "=")} {name} "\\n"' for name in properties)
        values = [f"{name}: {'/.+/' if p['type'] == 'string' else json_rule(p)}" for name, p in properties.items()]
        return "\n".join([f'start: {lines} "</call>" "\\n"?', *values])

    def arguments_as_json(self, text, tool):
        properties = json.loads(tool.schema)["properties"]
        lines = dict(line.split("=", 1) for line in text.partition(self.closing)[0].splitlines())
        return json.dumps({k: v if properties[k]["type"] == "string" else json.loads(v) for k, v in lines.items()})

    def parser(self, spec, constrained):
        return LinesParser(self, spec, constrained)


class LinesParser(DelimitedParser):
    def _read_arguments(self):
        if self._format.closing not in self._unread:
            return None
        self._events += [ArgumentsDelta(self._format.arguments_as_json(self._unread, self._tool)), CallEnd()]
        return self._read_separator


SCHEMA = {"properties": {"day": {"type": "string", "format": "date"}, "hours": {"type": "integer"}}}
TOOLS = [Function("weather", "", SCHEMA, strict=True)]
CALL = "<call>weather\nday=2024-02-29\nhours=7\n</call>"
ARGUMENTS = '{"day": "2024-02-29", "hours": 7}'
TEMPLATE = (
    "{# [/THINK] #}{{ tools | map(attribute='function.name') | join }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ '\n' }}"
    "{% for name, value in c.function.arguments.items() %}{{ name }}={{ value }}{{ '\n' }}{% endfor %}</call>"
    "{% endfor %}{% endfor %}<assistant>"
)


@pytest.fixture(autouse=True)
def lines_format(monkeypatch):
    fallback = FORMATS["hermes"]
    monkeypatch.delitem(FORMATS, "hermes")
    monkeypatch.setitem(FORMATS, "lines", LinesFormat())
    monkeypatch.setitem(FORMATS, "hermes", fallback)  # it must stay the last


def test_its_template_writes_the_calls_itself_and_its_markers_switch_thinking_off():
    runtime = SimpleNamespace(tokenizer=Tokenizer(tiny.byte_tokenizer(), TEMPLATE), chat_options=lambda given: given)
    chat = [
        ChatMessage("user", "Rain?"),
        ChatMessage("assistant", calls=[Call("1", "weather", ARGUMENTS)]),
        ChatMessage("tool", "wet", call_id="1"),
    ]
    service = ApiService(runtime, ChatConfig(reasoning_parser="auto"))
    prompt = service.chat.render(Turn(chat, TOOLS, thinking=False), TemplateBody())
    assert prompt == f"weather<user>Rain?<assistant>{CALL}<tool>wet<assistant>[THINK][/THINK]"


def test_its_calls_are_enforced_validated_and_parsed():
    spec = FORMATS["lines"].reply_spec(Thought(begun=False, budget=None), Turn([], TOOLS).calls())
    grammar = Grammar("text", "", spec)
    writer = Writer("llguidance")
    reply = f"[THINK]hm[/THINK]Wait.{CALL}\n{CALL}"
    assert writer.accepts(grammar, reply)
    assert not writer.accepts(grammar, reply.replace("7", "seven"))
    with pytest.raises(GrammarError, match="breaks the schema's format"):
        writer.accepts(grammar, reply.replace("2024", "2023"))

    parser = FORMATS["lines"].parser(spec, constrained=False)
    events = [event for character in reply for event in parser.feed(character)]
    call = [CallStart("weather"), ArgumentsDelta(ARGUMENTS), CallEnd()]
    assert list(join_events(events)) == [ThoughtDelta("hm"), TextDelta("Wait."), *call, *call]
