"""Real servers through the official clients: tool loops, thoughts, and streams that fold into the plain reply."""

import json
import re
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from actors_engine.server.api.chat.turns import UNSEEN
from support import oracle, schemas


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    days: Literal[1, 7]


SCHEMA = Weather.model_json_schema() | {"additionalProperties": False}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": SCHEMA, "strict": True}
TOOL = {"name": "weather", "input_schema": SCHEMA}
ASKED = [{"role": "user", "content": "Rain?"}]
TOO_LONG = [{"role": "user", "content": "a" * 2000}]
BRIEF = {"seed": 3, "thinking_token_budget": 6}


def same_but_for_ids(*replies):
    """The first of two requests warms the cache for the second, so that may differ too."""
    varying = r'"(id|call_id|created|created_at|\w*input_tokens|cached_tokens)": [^,}]*'
    first, *others = (re.sub(varying, "", json.dumps(reply, sort_keys=True)) for reply in replies)
    return all(other == first for other in others)


def dump(model, *without):
    def strip(value):
        if isinstance(value, dict):
            return {name: strip(inner) for name, inner in value.items() if name not in without and inner is not None}
        return list(map(strip, value)) if isinstance(value, list) else value

    return strip(model.model_dump(warnings=False))


def test_a_chat_tool_loop(oai, thinker):
    asked = {"model": "m", "tools": [{"type": "function", "function": FUNCTION}], "extra_body": BRIEF | {"seed": 5}}
    first = asked | {"messages": ASKED, "tool_choice": "required", "n": 4, "temperature": 10**6}  # the seed decides
    whole = oai(thinker).chat.completions.create(**first)
    with oai(thinker).chat.completions.stream(**first, stream_options={"include_usage": True}) as stream:
        folded = stream.get_final_completion()
    assert same_but_for_ids(
        *(dump(form, "index", "parsed_arguments", "avg_decoded_tokens_per_iter") for form in (whole, folded))
    )
    calls = [call for choice in whole.choices for call in choice.message.tool_calls]
    assert len({call.id for call in calls}) == len(calls) > 4, "some choice makes parallel calls"
    assert all(Weather.model_validate_json(call.function.arguments) for call in calls)
    assert {(option.finish_reason, option.message.content) for option in whole.choices} == {("tool_calls", None)}
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4 * (6 + len("</think>"))

    said = folded.choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in said.tool_calls[:1]]
    second = asked | {"messages": [*ASKED, said, *results], "max_tokens": 20}
    answer = oai(thinker).chat.completions.create(**second)
    assert answer.choices[0].message.reasoning_content and answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens


def test_a_named_tool_is_called_once_whatever_its_schema(oai, plain):
    odd = {"properties": {"set": {"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True}}}
    tools = [{"type": "function", "function": function} for function in (FUNCTION, {"name": "odd", "parameters": odd})]
    named = {"type": "function", "function": {"name": "odd"}}
    reply = oai(plain).chat.completions.create(model="m", messages=ASKED, tools=tools, tool_choice=named, n=4, seed=1)
    assert [[call.function.name for call in option.message.tool_calls] for option in reply.choices] == [["odd"]] * 4
    tools[1]["function"]["strict"] = True
    sound = {"type": "json_object"}  # so that the error has two fields to choose from
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        oai(plain).chat.completions.create(model="m", messages=ASKED, tools=tools, response_format=sound, stream=True)
    assert refusal.value.param == "tools"


def test_a_stop_string_does_not_cut_a_call(oai, plain):
    asked = {"model": "m", "messages": ASKED, "tools": [{"type": "function", "function": FUNCTION}], "seed": 1}
    (choice,) = oai(plain).chat.completions.create(**asked, tool_choice="required", stop=["\n", '"']).choices
    assert choice.finish_reason == "tool_calls"
    assert Weather.model_validate_json(choice.message.tool_calls[0].function.arguments)


def test_tools_that_are_not_called_change_no_token(oai, plain):
    asked = {"model": "m", "messages": ASKED, "tools": [{"type": "function", "function": FUNCTION}]}
    tokens = plain.http.post("/tokenize", json=asked).json()["tokens"]
    free = oai(plain).completions.create(model="m", prompt=tokens, seed=1, max_tokens=40)
    chat = oai(plain).chat.completions.create(**asked, seed=1, max_tokens=40)
    assert chat.choices[0].message.content == free.choices[0].text != ""


def test_the_thinking_switch(oai, thinker):
    def message(**fields):
        reply = oai(thinker).chat.completions.create(model="m", messages=ASKED, seed=1, max_tokens=9, extra_body=fields)
        return reply.choices[0].message.model_dump(exclude_none=True)

    assert message()["reasoning_content"] and not message()["content"]
    off = message(enable_thinking=False)
    assert off["content"] and "reasoning_content" not in off
    assert off == message(chat_template_kwargs={"enable_thinking": False}) == message(reasoning_effort="none")


@pytest.mark.parametrize("thinking", [False, True])
def test_after_a_tools_result_a_template_thinks_as_after_a_user(oai, thinker, thinking):
    marker = "{{ ('<think>' if thinking else '</think>') if messages[-1].role == 'user' }}"  # as DeepSeek V3.1's
    source = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}" + marker
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    history = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wet"}]
    more = {"chat_template": source, "chat_template_kwargs": {"thinking": True} if thinking else {}, "seed": 1}
    for messages, thinks in ((ASKED, thinking), (history, False)):
        (choice,) = (
            oai(thinker).chat.completions.create(model="m", messages=messages, max_tokens=9, extra_body=more).choices
        )
        assert bool(choice.message.content) != thinks


def test_a_responses_tool_loop(oai, thinker):
    asked = {"model": "m", "tools": [{"type": "function", **FUNCTION}], "instructions": "Be brief.", "store": False}
    first = asked | {"input": "Rain?", "tool_choice": "required", "parallel_tool_calls": False, "extra_body": BRIEF}
    whole = oai(thinker).responses.create(**first)
    with oai(thinker).responses.stream(**first) as stream:
        events = list(stream)
    assert same_but_for_ids(dump(whole), dump(stream.get_final_response(), "parsed_arguments"))
    openai.types.responses.Response.model_validate(whole.model_dump())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, call = whole.output
    for kind, text in (("reasoning_text", thought.content[0].text), ("function_call_arguments", call.arguments)):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    assert Weather.model_validate_json(call.arguments)

    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": [{"type": "input_text", "text": "wet"}],
    }
    second = asked | {"input": [*ASKED, *whole.output, result], "max_output_tokens": 20, "extra_body": BRIEF}
    with oai(thinker).responses.stream(**second) as stream:
        *events, last = stream
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == last.response.output_text != ""
    assert last.response.usage.input_tokens_details.cached_tokens >= whole.usage.input_tokens


def test_the_tools_of_a_coding_agent(oai, plain):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+b"}}
    tools = [
        patch,
        {"type": "namespace", "name": "mcp", "description": "", "tools": [{"type": "function", **FUNCTION}]},
    ]
    tools += [{"type": "web_search"}, {"type": "tool_search"}]

    def call(history, **choice):
        asked = {"model": "m", "input": history, "tools": tools, "tool_choice": choice, "extra_body": {"seed": 1}}
        events = oai(plain).responses.create(**asked, stream=True)
        (item,) = [event.item for event in events if event.type == "response.output_item.done"]
        return item

    custom = call(ASKED, type="custom", name="patch")
    assert custom.type == "custom_tool_call" and re.fullmatch("a+b", custom.input)
    history = [*ASKED, custom, {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}]
    spaced = call(history, type="function", name="weather", namespace="mcp")
    assert (spaced.type, spaced.namespace, spaced.name) == ("function_call", "mcp", "weather")
    assert plain.log.count("requests ask for a hosted tool") == 1


def test_a_history_from_a_hosted_model_is_read_for_what_a_text_model_can_use(plain):
    def prompt_tokens(route, **body):
        response = plain.http.post(f"/v1/{route}", json=body | {"max_tokens": 1, "cache_salt": str(body)})
        assert response.status_code == 200, response.text
        return response.json()["usage"].get("input_tokens") or response.json()["usage"]["prompt_tokens"]

    def chat(part):
        return prompt_tokens("chat/completions", messages=[{"role": "tool", "tool_call_id": "1", "content": [part]}])

    assert chat({"type": "image_url", "image_url": {"url": "data:,"}}) == chat({"type": "text", "text": UNSEEN})

    tools, result = [{"type": "function", **FUNCTION}], {"type": "function_call_output", "call_id": "1"}
    hosted = [{"type": "additional_tools", "role": "developer", "tools": tools}, {"type": "web_search_call"}]
    hosted.append(result | {"output": [{"type": "input_image", "image_url": "data:,"}]})
    explicit = [result | {"output": UNSEEN}]
    assert prompt_tokens("responses", input=hosted) == prompt_tokens("responses", input=explicit, tools=tools)

    def messages(*blocks):
        result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
        return prompt_tokens("messages", messages=[{"role": "user", "content": [result]}])

    found, image = {"type": "tool_reference", "tool_name": "weather"}, {"type": "image", "source": {}}
    assert messages(found, image) == messages({"type": "text", "text": UNSEEN})


def test_a_messages_tool_loop(claude, thinker):
    asked = {"model": "m", "max_tokens": 300, "tools": [TOOL], "extra_body": {"seed": 3}}
    asked |= {"thinking": {"type": "enabled", "budget_tokens": 6}}
    first = asked | {"messages": ASKED, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    whole = claude(thinker).messages.create(**first)
    with claude(thinker).messages.stream(**first) as stream:
        assert same_but_for_ids(dump(whole), dump(stream.get_final_message()))
    thought, call = whole.content
    assert thought.thinking and thought.signature and Weather(**call.input) and whole.stop_reason == "tool_use"
    counted = claude(thinker).messages.count_tokens(model="m", messages=ASKED, tools=[TOOL]).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "x"}],
        "is_error": True,
    }
    history = [*ASKED, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    with claude(thinker).messages.stream(**asked | {"messages": history, "max_tokens": 20}) as stream:
        assert "".join(stream.text_stream) == stream.get_final_message().content[-1].text
    assert stream.get_final_message().stop_reason == "max_tokens"
    assert stream.get_final_message().usage.cache_read_input_tokens >= counted


def test_the_beta_tool_runner_falls_back_from_threads(claude, plain):
    cities = []

    @anthropic.beta_tool
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """The forecast."""
        cities.append(city)
        return "wet"

    asked = {"model": "m", "max_tokens": 150, "messages": ASKED, "tool_choice": {"type": "tool", "name": "weather"}}
    turns = list(claude(plain).beta.messages.tool_runner(**asked, tools=[weather], max_iterations=2))
    assert [turn.stop_reason for turn in turns] == ["tool_use"] * 2 and cities
    refusal = plain.http.post("/v1/messages?beta=true", json=asked | {"thread": {"type": "create"}}).json()
    assert refusal["error"]["details"]["error_code"] == "thread_unsupported_request"


def test_a_billing_block_does_not_defeat_the_cache(claude, plain):
    def usage(system):
        return claude(plain).messages.create(model="m", max_tokens=1, system=system, messages=ASKED).usage

    usage([{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be kind.")])
    assert usage("x-anthropic-billing-header: 2\nBe kind.").input_tokens == 1


def test_schemas_on_the_other_apis(oai, claude, thinker):
    parsed = oai(thinker).responses.parse(model="m", input="Hi", text_format=schemas.Cat, extra_body=BRIEF)
    message = claude(thinker).messages.parse(
        model="m", max_tokens=200, messages=ASKED, output_format=Weather, extra_body=BRIEF
    )
    assert parsed.output_parsed.kind == "cat" and parsed.output[0].type == "reasoning"
    assert message.content[0].type == "thinking" and json.loads(message.content[1].text)["city"] in ("Oslo", "Rome")


def test_an_assistants_turn_is_continued(oai, claude, plain):
    messages, asked = [*ASKED, {"role": "assistant", "content": "Well"}], {"model": "m", "max_tokens": 9}
    text = oai(plain).completions.create(prompt="<user>Rain?<|end|><assistant>Well", seed=1, **asked).choices[0].text
    more = {"continue_final_message": True, "seed": 1}
    assert (
        oai(plain).chat.completions.create(messages=messages, extra_body=more, **asked).choices[0].message.content
        == text
    )
    stopped = claude(plain).messages.create(
        messages=messages, extra_body={"seed": 1}, stop_sequences=[text[-1]], **asked
    )
    assert "".join(block.text for block in stopped.content) == text.partition(text[-1])[0]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[-1])


def test_an_overflow_is_said_as_each_client_expects(oai, claude, plain):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 2018 tokens > 1023 maximum"):
        claude(plain).messages.create(model="m", max_tokens=9, messages=TOO_LONG)
    with pytest.raises(openai.BadRequestError) as refusal:
        oai(plain).responses.create(model="m", input=TOO_LONG)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    *_, last = oai(plain).responses.create(model="m", input=TOO_LONG, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(oai, plain, checkpoint, max_tokens):
    asked = {
        "model": "m",
        "prompt": "Scored, é",
        "echo": True,
        "logprobs": 1,
        "max_tokens": max_tokens,
        "seed": 1,
        "n": 2,
    }
    whole = oai(plain).completions.create(**asked)
    chunks = [chunk.choices[0] for chunk in oai(plain).completions.create(**asked, stream=True)]
    tokens = plain.http.post("/tokenize", json={"prompt": asked["prompt"]}).json()["tokens"]
    expected = oracle.logprobs(checkpoint(), tokens)[range(len(tokens) - 1), tokens[1:]]
    assert whole.usage.completion_tokens == 2 * max_tokens
    for choice in whole.choices:
        assert choice.text.startswith("Scored, é") and choice.finish_reason == "length"
        assert choice.logprobs.token_logprobs[: len(tokens)] == pytest.approx([None, *expected.tolist()], abs=0.1)
        assert len(choice.logprobs.tokens) == len(tokens) + max_tokens
        assert choice.logprobs.text_offset[:9] == list(range(9))
        its_chunks = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in its_chunks) == choice.text
        for name, column in choice.logprobs:
            assert [value for chunk in its_chunks for value in getattr(chunk.logprobs, name)] == column


@pytest.mark.parametrize(
    ("route", "body", "sign"),
    [
        ("completions", {"prompt": "a"}, ": keep-alive"),
        ("responses", {"input": "a"}, "event: response.in_progress"),
        ("messages", {"messages": ASKED}, "event: ping"),
    ],
)
def test_a_silent_stream_is_kept_alive(plain, route, body, sign):
    plain.runner.suspend()
    try:
        with plain.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as response:
            signs = (line for line in response.iter_lines() if line == sign)
            assert [next(signs), next(signs)] == [sign] * 2
    finally:
        plain.runner.resume()
