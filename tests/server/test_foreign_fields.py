"""What the clients of other servers send: fields that we do not know, and other names for those that we do."""

import json
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors_engine.protocol.config.server import ChatConfig
from actors_engine.server.api import notices
from actors_engine.server.api.anthropic.messages import MessagesBody
from actors_engine.server.api.chat.truncation import shortened
from actors_engine.server.api.chat.turns import UNSEEN, Call, ChatMessage, Turn
from actors_engine.server.api.fields import is_within
from actors_engine.server.api.openai import chat
from actors_engine.server.api.service import ApiService
from actors_engine.server.engine.validation import convert
from support import tiny
from support.in_process import served

HELLO = [{"role": "user", "content": "Hi"}]
SHORT = {"max_tokens": 4, "seed": 1, "ignore_eos": True}
ROUTES = {
    "/v1/completions": {"prompt": "Hi"} | SHORT,
    "/v1/chat/completions": {"messages": HELLO, "stream": True} | SHORT,
    "/v1/responses": {"input": "Hi"} | SHORT,
    "/v1/messages": {"messages": HELLO} | SHORT,
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
ONE = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
LETTER, BRACE = tiny.byte_tokenizer().encode("a}")
CLOSING = {BRACE: 100}  # so that no other argument follows


def post_chat(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": HELLO} | SHORT | fields)


def prompt_of(server, messages):
    return server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_front_ends_own_fields_are_ignored_and_named(plain, route):
    own = {"keep_alive": "5m", "num_ctx": 4096, "id": 1, "é\r\nX-Other: b": 1, "nothing": None}
    response = plain.http.post(route, json=ROUTES[route] | own)
    assert response.status_code == 200
    assert response.headers["x-ignored-fields"] == "keep_alive, num_ctx, id, %C3%A9%0D%0AX-Other%3A%20b"
    assert "x-ignored-fields" not in plain.http.post(route, json=ROUTES[route]).headers


def test_the_header_is_bounded(plain):
    names = post_chat(plain, **{f"{number:0100}": 1 for number in range(1000)}).headers["x-ignored-fields"].split(", ")
    assert names == ["0" * 64] * 16 + ["..."]


def test_each_ignored_field_is_logged_once_and_only_so_many_are(monkeypatch):
    lines = []
    monkeypatch.setattr(notices.log, "warning", lambda form, text: lines.append(text))
    service = ApiService(None, ChatConfig())
    for number in [0, 0, *range(200)]:
        assert service.read(b'{"field_%d": 1}' % number, chat.FIELDS) == {}
    assert len(set(lines)) == len(lines) == 65
    assert "`field_0`" in lines[0] and "more unknown fields" in lines[-1]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ("temprature", "did you mean `temperature`"),
        ("maxTokens", "did you mean `max_tokens`"),
        ("tool_chioce", "did you mean `tool_choice`"),
        ("top_logprob", "did you mean `top_logprobs`"),
        ("N", "did you mean `n`"),
        ("logprob_token_ids", "not supported"),
        ("max_output_tokens", "use max_tokens"),
        ("regex", "response_format"),
    ],
)
def test_a_slip_or_a_field_that_we_lack_is_refused(plain, field, cause):
    response = post_chat(plain, **{field: 1})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, field, "unknown_parameter")
    assert cause in error["message"]


def test_a_field_that_we_lack_is_ignored_if_it_asks_for_nothing(plain):
    response = post_chat(plain, return_prompt_text=False, logits_processors=[], truncation_side="left")
    assert response.headers["x-ignored-fields"] == "return_prompt_text, logits_processors"


def distance(first, second):
    if not first or not second:
        return len(first + second)
    replaced = distance(first[1:], second[1:]) + (first[0] != second[0])
    return min(replaced, distance(first[1:], second) + 1, distance(first, second[1:]) + 1)


@given(st.text("abc", max_size=5), st.text("abc", max_size=5), st.integers(0, 2))
def test_edits_are_counted_as_levenshtein_does(first, second, edits):
    assert is_within(edits, first, second) == (distance(first, second) <= edits)


def test_a_prompt_can_be_cut_to_what_leaves_room_for_the_answer(plain):
    usage = plain.complete(prompt="a" * 2000, truncate_prompt_tokens=-1, **SHORT).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1020, 4)
    assert plain.complete(prompt="a", truncate_prompt_tokens=0).status_code == 400


def test_a_chat_may_spell_its_thinking_in_three_ways(thinker):
    def message(**fields):
        return post_chat(thinker, max_tokens=30, logit_bias={LETTER: 100}, **fields).json()["choices"][0]["message"]

    budgeted = message(thinking_token_budget=2)
    assert budgeted["reasoning_content"] == "aa" and budgeted["content"]
    assert message(reasoning={"max_tokens": 2}) == message(thinking={"type": "enabled", "budget_tokens": 2}) == budgeted

    off = message(reasoning_effort="none")
    assert off == message(reasoning={"enabled": False}) == message(thinking={"type": "disabled"}) != message()
    assert off == message(reasoning={"effort": "none"}) == message(thinking=False)

    hidden = {"role": "assistant", "content": budgeted["content"]}
    assert message(reasoning={"max_tokens": 2, "exclude": True}) == hidden
    assert message(thinking_token_budget=2, include_reasoning=False) == hidden
    assert "reasoning_content" not in post_chat(thinker, include_reasoning=False, stream=True).text


def test_functions_are_called_in_their_own_form(plain, oai):
    function = {"name": "f", "parameters": ONE, "strict": True}
    request = {"model": "", "messages": HELLO, "functions": [function], "function_call": {"name": "f"}}
    request |= {"temperature": 0, "max_tokens": 200}
    (choice,) = oai(plain).chat.completions.create(**request).choices
    called = choice.message.function_call
    assert (choice.finish_reason, called.name, json.loads(called.arguments)) == ("function_call", "f", {"a": 1})
    assert choice.message.tool_calls is None

    chunks = [chunk.choices[0] for chunk in oai(plain).chat.completions.create(**request, stream=True)]
    parts = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert (parts[0].name, chunks[-1].finish_reason) == ("f", "function_call")
    assert "".join(part.arguments for part in parts) == called.arguments

    old = [choice.message.model_dump(), {"role": "function", "name": "f", "content": "2"}]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": called.model_dump()}]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    assert prompt_of(plain, HELLO + old) == prompt_of(plain, HELLO + new)
    assert post_chat(plain, function_call={"name": "f"}).json()["error"]["param"] == "function_call"


def test_a_custom_tool_in_a_chat_gets_free_text(plain, oai):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls -l"}}
    request = {"model": "", "messages": HELLO, "temperature": 0, "max_tokens": 200}
    request |= {"tools": [{"type": "custom", "custom": {"name": "sh", "format": grammar}}]}
    request |= {"tool_choice": {"type": "custom", "custom": {"name": "sh"}}, "logit_bias": CLOSING}
    (choice,) = oai(plain).chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    custom = {"name": "sh", "input": "ls -l"}
    assert (choice.finish_reason, call.type, call.custom.model_dump()) == ("tool_calls", "custom", custom)

    lines = plain.http.post("/v1/chat/completions", json=request | {"stream": True}).text.splitlines()
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
    (streamed,) = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert (streamed["index"], streamed["type"], streamed["custom"]) == (0, "custom", custom)

    as_function = {"role": "assistant", "tool_calls": [{"function": {"name": "sh", "arguments": '{"input":"ls -l"}'}}]}
    assert prompt_of(plain, [*HELLO, choice.message.model_dump()]) == prompt_of(plain, [*HELLO, as_function])


@pytest.mark.parametrize(
    "markers",
    [
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
    ],
)
async def test_a_suffix_is_laid_out_with_the_models_own_tokens(checkpoint, tmp_path, markers):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([*markers, "<|file_sep|>"])
    tokenizer.save_pretrained(tmp_path)
    first, second, third, end = tokenizer.convert_tokens_to_ids([*markers, "<|file_sep|>"])
    async with served(checkpoint(), tokenizer=str(tmp_path)) as server:

        async def complete(**fields):
            body = {"prompt": "a(", "suffix": ")", "max_tokens": 4, "return_token_ids": True} | fields
            return (await server.http.post("/v1/completions", json=body)).json()

        (choice,) = (await complete(logit_bias={end: 100}))["choices"]
        assert choice["prompt_token_ids"] == [first, *tokenizer.encode("a("), second, *tokenizer.encode(")"), third]
        assert (choice["text"], choice["finish_reason"]) == ("", "stop")
        for clash in ({"echo": True}, {"prompt": [1]}, {"truncate_prompt_tokens": 2}):
            assert (await complete(**clash))["error"]["param"] == "suffix"


def test_truncation_leaves_out_the_oldest_turns(plain):
    def respond(items, **fields):
        return plain.http.post("/v1/responses", json={"input": items, "instructions": "Hm."} | SHORT | fields).json()

    items = [{"role": role, "content": letter * 200} for role, letter in zip(cycle(["user", "assistant"]), "abcdefg")]
    assert respond(items)["error"]["code"] == "context_length_exceeded"
    truncated, expected = respond(items, truncation="auto"), respond(items[4:])
    assert truncated["usage"]["input_tokens"] == expected["usage"]["input_tokens"] and truncated["truncation"] == "auto"
    assert truncated["output"][0]["content"] == expected["output"][0]["content"]
    roomy = respond(items, truncation="auto", max_tokens=500, timeout=1e-6)
    assert roomy["usage"]["input_tokens"] == respond(items[6:])["usage"]["input_tokens"]
    assert respond("a" * 2000, truncation="auto")["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("room", "kept"), [(9, "SqaQcrdr"), (7, "SQcrdr"), (5, "SQdr"), (1, "SQdr")])
def test_truncation_keeps_the_last_question_and_no_result_without_its_call(room, kept):
    roles = {"S": "system", "q": "user", "Q": "user", "r": "tool"}
    messages = [
        ChatMessage(roles.get(text, "assistant"), text, calls=[Call("", "f", "")] * (text in "cd"))
        for text in "SqaQcrdr"
    ]
    turn = shortened(Turn(messages), lambda turn: len(turn.messages) <= room)
    assert "".join(message.text for message in turn.messages) == kept


def test_anthropics_documents_and_search_results_become_text(plain):
    text = {"type": "text", "text": "Grass is green."}
    document = {"type": "document", "source": {"type": "text", "data": "Snow is white."}, "title": "A", "context": "B"}
    chunks = {"type": "document", "source": {"type": "content", "content": [text, text]}}
    found = {"type": "search_result", "source": "wiki", "title": "C", "content": [text], "citations": {"enabled": True}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [found, pdf]}
    body = {"messages": [{"role": "user", "content": [result, document, chunks, {"type": "text", "text": "Why?"}]}]}

    tool, user = convert(body, MessagesBody).messages[0].read()
    assert tool.text == f"Title: C\nSource: wiki\nGrass is green.\n\n{UNSEEN}"
    assert user.text == "Title: A\nContext: B\nSnow is white.\n\nGrass is green.\nGrass is green.\n\nWhy?"
    assert plain.http.post("/v1/messages", json=body | SHORT).status_code == 200
    refused = plain.http.post("/v1/messages", json={"messages": [{"role": "user", "content": [pdf]}]})
    assert refused.status_code == 400 and "PDFs are not supported" in refused.text
