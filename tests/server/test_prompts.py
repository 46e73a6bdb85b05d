"""Templates with each family's habits, given a history that has everything."""

import json
from types import SimpleNamespace

import pytest

from actors_engine import RequestError
from actors_engine.protocol.config.server import ChatConfig
from actors_engine.protocol.formats import FORMATS, detect_format
from actors_engine.server.api.bodies import TemplateBody
from actors_engine.server.api.chat.prompts import PromptBuilder
from actors_engine.server.api.chat.turns import Call, ChatMessage, Function, Turn
from actors_engine.server.api.service import ApiService
from actors_engine.server.engine.tokenizer import Tokenizer
from support import tiny

CALLS = [Call("call_1", "look", '{"at": "é"}'), Call("call_2", "wait", "{}")]
HISTORY = [
    ChatMessage("system", "first"),
    ChatMessage("system", "second"),
    ChatMessage("user", "question"),
    ChatMessage("assistant", calls=CALLS),
    ChatMessage("tool", "seen", call_id="call_1"),
    ChatMessage("tool", "waited", call_id="call_2"),
    ChatMessage("system", "late"),
]
TURN = Turn(HISTORY, [Function("look", "Looks."), Function("wait")])


def template(call, before="", guard=""):
    return (
        before + "{% for m in messages %}" + guard + "<{{ m.role }}>{{ m.content or '' }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}{% endfor %}"
    )


def render(source, turn=TURN):
    return PromptBuilder(Tokenizer(tiny.byte_tokenizer(), source), ChatConfig()).render(turn, {})


def test_a_template_that_can_say_everything_gets_the_chat_as_it_is():
    source = template("({{ c.function.arguments | tojson }})", "{{ tools | map(attribute='function.name') | join }}")
    assert render(source) == (
        "lookwait<system>first<system>second<user>question"
        '<assistant>({"at": "é"})({})<tool>seen<tool>waited<system>late'
    )


def test_a_template_that_joins_strings_gets_the_arguments_as_text():
    assert '<assistant>({"at": "é"})({})<tool>seen' in render(template("{{ '(' + c.function.arguments + ')' }}"))


def test_a_template_that_knows_no_tools_has_them_described_and_the_calls_written():
    prompt = render(tiny.TEMPLATE)
    assert json.dumps(TURN.tools[0].for_template()["function"]) in prompt.partition("<user>")[0]
    assert '<assistant><tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>\n<tool_call>' in prompt
    assert "<user><tool_response>\nseen\n</tool_response>\n\n<tool_response>\nwaited" in prompt


@pytest.mark.parametrize(
    "source",
    [
        template("", guard="{{ raise_exception('no') if m.role == 'system' and not loop.first }}"),
        "{% for role in (true, false) %}{% for m in messages if (m.role == 'system') == role %}"
        "<{{ m.role }}>{{ m.content }}{% endfor %}{% endfor %}",
    ],
)
def test_a_late_system_message_stays_in_place(source):
    earlier, later = (render(source, Turn(HISTORY[:end])) for end in (-1, None))
    assert earlier.startswith("<system>first\n\nsecond<user>")
    assert later.startswith(earlier[: earlier.index("<tool_response>")])
    assert later.rindex("late") > later.index("question")


def test_a_template_that_refuses_parallel_calls_still_gets_them():
    source = template("{{ c.function.arguments | tojson }}{{ raise_exception('one') if loop.index > 1 }}")
    assert '{"name": "wait", "arguments": {}}' in render(source)


def test_mistrals_ids_have_nine_characters_and_still_pair_up():
    check = (
        "{{ raise_exception('id') if c.id | length != 9 }}[TOOL_CALLS]{{ c.function.arguments | tojson }}#{{ c.id }}"
    )
    prompt = render(template(check, guard="{{ '#' ~ m.tool_call_id if m.tool_call_id }}"))
    ids = [piece[:9] for piece in prompt.split("#")[1:]]
    assert ids[:2] == ids[2:] and len(set(ids)) == 2


@pytest.mark.parametrize(
    ("source", "form"),
    [
        ("<|im_start|> <tool_call>", "hermes"),
        ("", "hermes"),
        ("<|start_header_id|>", "llama3"),
        ("[TOOL_CALLS]", "mistral"),
        ("[TOOL_CALLS] [ARGS]", "mistral_v11"),
        ("<\uff5ctool\u2581calls\u2581begin\uff5c> ```json", "deepseek_v3"),
        ("<\uff5ctool\u2581calls\u2581begin\uff5c>", "deepseek_v31"),
    ],
)
def test_the_format_follows_from_the_template(source, form):
    assert detect_format(source).name == form


ALTERNATING = template(
    "", guard="{{ raise_exception('alternate') if m.role != ('user', 'assistant')[loop.index0 % 2] }}"
)


@pytest.mark.parametrize(
    ("roles", "prompt"),
    [
        (["user", "user"], "<user>0\n\n1"),
        (["user", "assistant", "assistant", "user"], "<user>0<assistant>1\n\n2<user>3"),
        (["assistant", "user"], "<user><assistant>0<user>1"),
    ],
)
def test_runs_of_one_role_are_joined_only_where_roles_must_alternate(roles, prompt):
    turn = Turn([ChatMessage(role, str(at)) for at, role in enumerate(roles)])
    assert render(ALTERNATING, turn) == prompt
    assert render(template(""), turn) == "".join(f"<{role}>{at}" for at, role in enumerate(roles))


# As Mistral Nemo's: the system message only within a user's last turn, and either a text or calls.
NEMO = (
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.tool_calls | map(attribute='function.arguments') | list | tojson if m.tool_calls else m.content }}"
    "{% endfor %}"
)


def test_the_system_message_and_the_text_beside_a_call_survive_a_template_that_drops_them():
    chat = [HISTORY[0], HISTORY[2], ChatMessage("assistant", "I will look.", calls=CALLS[:1]), HISTORY[4]]
    before = render(NEMO, Turn(chat[:2]))
    assert before == "<user>first\n\nquestion"
    assert render(NEMO, Turn(chat)) == before + '<assistant>I will look.<assistant>[{"at": "é"}]<tool>seen'


def test_documents_are_shown_or_refused():
    turn = Turn(HISTORY[2:3], template_options={"documents": [{"title": "a", "text": "a fact"}]})
    assert "a fact" in render(template("", "{{ documents }}"), turn)
    with pytest.raises(RequestError, match="no place for documents"):
        render(template(""), turn)


def service_for(source, **options):
    wrapped = tiny.byte_tokenizer()
    wrapped.add_tokens(["<think>", "</think>"])
    wrapped.chat_template = source
    runtime = SimpleNamespace(tokenizer=Tokenizer(wrapped), chat_options=lambda given: given)
    return ApiService(runtime, ChatConfig(**options))


LISTING = "{% if tools %}Tools: {{ tools | tojson }}. INSTRUCTION{% endif %}"
HERMES_CALL = (
    '<tool_call>{"name":"{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
)
OTHER_CALLS = {
    "XML": "<call>\n<invoke={{ c.function.name }}>{% for key in c.function.arguments %}<argument={{ key }}>"
    "{% endfor %}",
    "channels": "to=functions.{{ c.function.name }}<|message|>{{ c.function.arguments | tojson }}",
    "none": "",
}


@pytest.mark.parametrize(
    ("call", "parser"), [*((call, "auto") for call in OTHER_CALLS.values()), (HERMES_CALL, "mistral")], ids=range(4)
)
def test_with_calls_that_the_grammar_forbids_there_is_a_warning_and_a_prompt_that_agrees_with_it(caplog, call, parser):
    service = service_for(template(call, LISTING), tool_parser=parser)
    prompt, again = (service.chat.render(TURN, TemplateBody()) for _ in range(2))
    form = FORMATS["hermes" if parser == "auto" else parser]
    assert prompt == again and "INSTRUCTION" not in prompt
    assert "To call one, write:\n" + form.openings[0] in prompt
    assert form.write_calls([(earlier.name, earlier.arguments) for earlier in CALLS]) in prompt
    assert caplog.text.count("does not write tool calls as") == 1


@pytest.mark.parametrize(
    "source",
    [template(HERMES_CALL, LISTING), template("", LISTING.replace("INS", '<tool_call>\n{"name": ...} INS'))],
    ids=["writes them", "asks for them"],
)
def test_a_template_that_agrees_with_the_grammar_lists_the_tools_itself(caplog, source):
    assert "INSTRUCTION" in service_for(source).chat.render(TURN, TemplateBody())
    assert not caplog.text


def test_a_second_round_of_calls_is_opened_like_the_first():
    form = FORMATS["deepseek_v3"]
    head = form.header.replace("NAME", "{{ c.function.name }}")
    forgetful = (  # as DeepSeek-R1's, which notes that a round has begun, and never that it has ended
        "{% set ns = namespace(begun=false) %}{% for m in messages %}{% for c in m.tool_calls or [] %}"
        f"{{% if not ns.begun %}}<assistant>{form.trigger}{{% endif %}}{head}"
        "{{ c.function.arguments | tojson }}{% set ns.begun = true %}"
        "{% else %}<{{ m.role }}>{{ m.content }}{% endfor %}{% endfor %}"
    )
    one_round = [HISTORY[2], ChatMessage("assistant", calls=CALLS[:1]), HISTORY[4]]
    assert render(forgetful, Turn(one_round)).endswith("<tool>seen")
    assert render(forgetful, Turn(one_round + one_round[1:])).count("<assistant>" + form.trigger) == 2


@pytest.mark.parametrize("parser", ["auto", "qwen3"])
@pytest.mark.parametrize(("mention", "ending"), [("", ""), ("{# </think> #}", "<think>\n\n</think>\n\n")])
def test_thinking_is_closed_only_where_the_template_knows_of_it(parser, mention, ending):
    service = service_for(tiny.TEMPLATE + mention, reasoning_parser=parser)
    prompt = service.chat.render(Turn(HISTORY[2:3], thinking=False), TemplateBody())
    assert prompt == "<user>question<|end|><assistant>" + ending


def test_earlier_calls_go_to_the_template_for_tools_even_if_none_are_on_offer():
    service = service_for({"default": tiny.TEMPLATE, "tool_use": template(HERMES_CALL)})
    assert '"name":"look"' in service.chat.render(Turn(HISTORY), TemplateBody())
    assert service.chat.render(Turn(HISTORY[2:3]), TemplateBody()).endswith("<|end|><assistant>")
