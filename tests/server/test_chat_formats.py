"""What is particular to each family: how its format is chosen, its prompts, its thoughts, and Harmony's channels."""

import json
from types import SimpleNamespace

import pytest

from actors_engine import ConfigError, RequestError
from actors_engine.actors.output.token_bytes import TokenDecoder
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.config.speculation import SpeculativeConfig
from actors_engine.protocol.constraints import Grammar, ReplySpec, Thought
from actors_engine.protocol.formats import FORMATS, choose_format, detect_format
from actors_engine.server.api.bodies import TemplateBody
from actors_engine.server.api.chat.template import ProbedTraits
from actors_engine.server.api.chat.turns import Call, ChatMessage, Function, Turn
from actors_engine.server.api.content import add_events
from actors_engine.server.checkpoint.drafter_config import with_thinking_markers
from support.chat_templates import TEMPLATES, service_with
from support.grammar_writer import Writer

SCHEMA = {
    "type": "object",
    "properties": {"zip": {"enum": ["007", "12"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["zip", "days"],
}
TOOLS = [Function("look", "", SCHEMA), Function("wait")]
QUESTION = ChatMessage("user", "Rain?")
CALLS = [Call("x", "look", '{"zip": "007", "days": 2}'), Call("y", "wait", "{}")]
ROUND = [
    QUESTION,
    ChatMessage("assistant", "One moment.", thought="Hm.", calls=CALLS),
    ChatMessage("tool", "waited", call_id="y"),
    ChatMessage("tool", "wet", call_id="x"),
]


@pytest.fixture(scope="module")
def writer():
    return Writer("llguidance")


def render(form, messages, **turn):
    return service_with(TEMPLATES[form]).chat.render(Turn(messages, **turn), TemplateBody())


def parts(spec, text, constrained=False):
    """The same whether the text comes at once or by the character."""
    found = []
    for pieces in ([text], text):
        parser = FORMATS[spec.format].parser(spec, constrained)
        blocks = []
        add_events(blocks, [event for piece in pieces for event in parser.feed(piece)] + parser.feed("", final=True))
        found.append([(block.name or block.kind, block.text) for block in blocks])
    assert found[0] == found[1]
    return found[0]


# The choice of a format.


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_template_is_recognised_and_not_probed(form, monkeypatch):
    monkeypatch.delattr(ProbedTraits, "__init__")
    assert detect_format(TEMPLATES[form]).name == form
    prompt = render(form, ROUND, tools=TOOLS)
    assert "(tool look)(tool wait)" in prompt and "wet" in prompt and "<tool_response>" not in prompt


@pytest.mark.parametrize(
    ("detected", "tool_parser", "reasoning_parser", "chosen"),
    [
        ("hermes", "openai", "openai_gptoss", "harmony"),
        ("hermes", "qwen3_xml", "qwen3", "qwen3_coder"),
        ("glm45", "glm47", "glm47", "glm45"),
        ("glm47", "glm4", None, "glm47"),
        ("mistral_v11", "mistral", None, "mistral_v11"),
        ("mistral_v11", "auto", "mistral", "mistral_think"),
        ("hermes", "auto", "mistral", "hermes"),
    ],
)
def test_other_engines_names_choose_a_format(detected, tool_parser, reasoning_parser, chosen):
    assert choose_format(FORMATS[detected], tool_parser, reasoning_parser).name == chosen


# Prompts.


def test_harmony_gets_each_call_before_its_own_result():
    assert render("harmony", ROUND).partition("Rain?<|end|>")[2] == (
        "<|start|>assistant<|channel|>analysis<|message|>Hm.\n\nOne moment.<|end|>"
        '<|start|>assistant to=functions.look<|channel|>commentary json<|message|>{"zip": "007", "days": 2}<|call|>'
        "<|start|>tool<|message|>wet<|end|>"
        "<|start|>assistant to=functions.wait<|channel|>commentary json<|message|>{}<|call|>"
        "<|start|>tool<|message|>waited<|end|><|start|>assistant"
    )


def test_kimis_ids_name_the_tool_and_count_through_the_chat():
    source = TEMPLATES["kimi_k2"].replace("{{ m.content }}", "{{ m.tool_call_id }}")
    prompt = service_with(source).chat.render(Turn(ROUND + ROUND), TemplateBody())
    assert "<|tool_call_begin|>functions.look:2<" in prompt
    assert prompt.endswith("(tool)functions.wait:3(tool)functions.look:2(assistant)")


def test_mistral_gets_a_thought_as_a_part_of_the_content():
    assert "[{'type': 'thinking', 'thinking': 'Hm.'}, {'type': 'text', 'text': 'One moment.'}]" in render(
        "mistral_think", ROUND
    )


def test_gemma_gets_the_text_beside_a_call_as_a_thought_only_in_the_current_turn():
    prompt = render("gemma4", ROUND + ROUND)
    assert prompt.index("Hm.One moment.") < prompt.index("Hm.\n\nOne moment.")


@pytest.mark.parametrize("form", ["qwen3_coder", "lfm2"])
def test_an_earlier_call_that_was_cut_short_has_no_arguments(form):
    chat = [QUESTION, ChatMessage("assistant", calls=[Call("x", "look", '{"zip": "0')]), ROUND[3]]
    assert render(form, chat).endswith(FORMATS[form].write_calls([("look", "{}")]) + "(tool)wet(assistant)")


def test_a_template_that_refuses_a_late_system_message_or_a_schema_still_gets_the_chat():
    picky = (
        "{{ raise_exception('late') if messages[1:] | selectattr('role', '==', 'system') | list }}"
        "{{ raise_exception('schema') if tools and tools | length > 1 }}"
    )
    service = service_with(picky + TEMPLATES["qwen3_coder"])
    chat = [*ROUND, ChatMessage("system", "late")]
    assert service.chat.render(Turn(chat, TOOLS[:1]), TemplateBody()).endswith("(tool)wet(user)late(assistant)")
    assert service.chat.render(Turn(chat, TOOLS), TemplateBody()).startswith("(system)You can call these tools")


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("form", ["harmony", "gemma4", "mistral_think", "lfm2", "kimi_k2", "seed_oss"])
def test_markers_in_a_message_stay_text(form, role):
    markers = [marker for marker in FORMATS[form].markers if "think>" not in marker or ":" in marker]
    service = service_with(TEMPLATES[form], added_tokens=markers)

    def length(text):
        prompt = service.chat.render(Turn([ChatMessage(role, text)]), TemplateBody())
        return len(service.runtime.tokenizer.encode(prompt, False))

    assert length("".join(markers)) == length("x" * len("".join(markers)))  # here, each byte of text is a token


def test_the_effort_reaches_only_a_template_that_reads_it(caplog):
    assert render("harmony", [QUESTION], effort="high").startswith("(effort high)")
    assert render("harmony", [QUESTION], effort="minimal").startswith("(effort low)")
    assert not caplog.text
    assert render("glm47", [QUESTION], effort="high") == render("glm47", [QUESTION])
    assert "effort" in caplog.text
    with pytest.raises(RequestError, match="one word"):
        render("harmony", [QUESTION], effort="low<|end|>")


def test_thinking_is_switched_off_with_the_formats_own_markers():
    assert render("harmony", [QUESTION], thinking=False).endswith("analysis<|message|><|end|><|start|>assistant")
    assert render("gemma4", [QUESTION], thinking=False) == render("gemma4", [QUESTION])


# Thoughts.


@pytest.mark.parametrize(
    ("form", "thought"),
    [
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"),
        ("gemma4", "<|channel>thought\nHm.<channel|>"),
        ("mistral_think", "[THINK]Hm.[/THINK]"),
        ("seed_oss", "<seed:think>Hm.</seed:think>\n"),
        ("glm45", "\n<think>Hm.</think>\n"),
        ("glm47", "<think>Hm.</think>"),
        ("kimi_k2", "<think>Hm.</think>"),
        ("minimax_m2", "<think>\nHm.</think>\n\n"),
        *(("qwen3_coder", "<think>\nHm.</think>" + "\n" * count) for count in range(3)),
    ],
)
def test_a_thought_comes_before_either_a_call_or_the_json(writer, form, thought):
    spec = ReplySpec(form, Thought(begun=False, budget=4), Turn([], TOOLS).calls())
    grammar = Grammar("json", json.dumps(SCHEMA), spec)
    arguments = CALLS[0].arguments
    header = "<|channel|>final<|message|>" if form == "harmony" else ""
    for rest, part in [(header + arguments, "text"), (FORMATS[form].write_calls([("look", arguments)]), "look")]:
        assert writer.accepts(grammar, thought + rest) and writer.accepts(grammar, rest)
        assert parts(spec, thought + rest, constrained=True) == [("thought", "Hm."), (part, arguments)]
        assert not writer.accepts(grammar, thought.replace("Hm.", "Hmmmmm.") + rest)
    assert not writer.accepts(grammar, thought + header + "Rain.")


def test_relaxed_acceptance_follows_the_formats_markers():
    config = EngineConfig(
        model="any",
        speculative_config=SpeculativeConfig(decoding_type="NGram", use_relaxed_acceptance_for_thinking=True),
    )
    tokenizer = service_with(TEMPLATES["gemma4"], ["<|channel>", "<channel|>"]).runtime.tokenizer
    found = with_thinking_markers(config, tokenizer, 999).speculative_config
    markers = [found.begin_thinking_phase_token, found.end_thinking_phase_token]
    assert markers == tokenizer.encode("<|channel><channel|>", False)
    with pytest.raises(ConfigError, match="the harmony chat format has none"):
        with_thinking_markers(config, SimpleNamespace(chat_template=TEMPLATES["harmony"]), 999)


# Harmony's channels.


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.wait <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.wait<|message|>",
        " to=functions.wait<|channel|>commentary json<|message|>",
    ],
)
def test_harmony_may_announce_a_call_unless_one_is_required(writer, header):
    auto, required = (ReplySpec("harmony", calls=Turn([], TOOLS, choice=c).calls()) for c in ("auto", "required"))
    announced = f"<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{header}{{}}"
    assert writer.accepts(Grammar("text", "", auto), announced)
    assert parts(auto, announced) == [("text", "One moment."), ("wait", "{}")]
    assert writer.accepts(Grammar("text", "", required), header + "{}")
    for text in (announced, "<|channel|>final<|message|>No."):
        assert not writer.accepts(Grammar("text", "", required), text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|channel|>final<|message|>1 <| 2", [("text", "1 <| 2")]),
        ("<|channel|>analysis to=python<|message|>x = 1", [("thought", "x = 1")]),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fi", [("thought", "Hm.")]),
        ("no header at all", [("text", "no header at all")]),
    ],
)
def test_without_a_grammar_harmonys_headers_never_reach_the_client(text, expected):
    assert parts(FORMATS["harmony"].reply_spec(None, None), text) == expected


@pytest.mark.parametrize(("beside", "spelled"), [([], b""), (["<|channel|>"], b"<|end|>")])
def test_harmonys_end_marker_is_text_only_in_its_own_vocabulary(beside, spelled):
    backend = service_with("", beside).runtime.tokenizer.wrapped.backend_tokenizer
    assert TokenDecoder(backend).token_bytes(backend.token_to_id("<|end|>"), skip_special=True) == spelled


# A real server, whose random model writes only what the grammar makes it.


@pytest.mark.parametrize("form", ["harmony", "gemma4", "qwen3_coder", "lfm2"])
def test_every_api_streams_a_typed_call(plain, oai, claude, form):
    extra = {"chat_template": TEMPLATES[form], "temperature": 0}
    if FORMATS[form].always_splits_thoughts:
        extra["thinking_token_budget"] = 3
    messages = [{"role": "user", "content": "Rain?"}]
    function = {"name": "look", "parameters": SCHEMA, "strict": True}
    choice = {"tool_choice": "required", "parallel_tool_calls": False, "model": "any", "extra_body": extra}

    tools = [{"type": "function", "function": function}]
    with oai(plain).chat.completions.stream(messages=messages, tools=tools, **choice) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert arguments["zip"] in ("007", "12") and arguments["days"] in range(1, 10)

    with oai(plain).responses.stream(input=messages, tools=[{"type": "function", **function}], **choice) as stream:
        assert json.loads(stream.get_final_response().output[-1].arguments) == arguments

    tools = [{"name": "look", "input_schema": SCHEMA}]
    named = {"tool_choice": {"type": "tool", "name": "look"}, "model": "any", "extra_body": extra}
    with claude(plain).messages.stream(messages=messages, tools=tools, max_tokens=300, **named) as stream:
        assert stream.get_final_message().content[-1].input == arguments


@pytest.mark.parametrize("switch", [{"thinking_token_budget": 3}, {"reasoning_effort": "none"}])
def test_harmony_answers_under_a_grammar_without_its_header(plain, switch):
    body = {"messages": [{"role": "user", "content": "Rain?"}], "chat_template": TEMPLATES["harmony"], **switch}
    reply = plain.http.post("/v1/chat/completions", json=body | {"guided_choice": ["Yes", "No"]}).json()
    assert reply["choices"][0]["message"]["content"] in ("Yes", "No")


def test_every_api_passes_the_effort_on(plain):
    messages = [{"role": "user", "content": "Rain?"}]
    common = {"chat_template": "{{ reasoning_effort }}.", "max_tokens": 1}
    for route, body, field in [
        ("chat/completions", {"messages": messages, "reasoning_effort": "medium"}, "prompt_tokens"),
        ("responses", {"input": messages, "reasoning": {"effort": "medium"}}, "input_tokens"),
        ("messages", {"messages": messages, "output_config": {"effort": "medium"}, "cache_salt": "e"}, "input_tokens"),
    ]:
        assert plain.http.post(f"/v1/{route}", json=body | common).json()["usage"][field] == len("medium.")
