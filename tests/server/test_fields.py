"""Every field of every API has an effect, is refused by name, or is a listed hint. No value of any gives a 5xx."""

import copy
import json
import random
import re
import threading

import pytest

from actors_engine.server.api import bodies, decoding
from actors_engine.server.api.anthropic import messages
from actors_engine.server.api.openai import chat, completions, responses
from support import tiny

HELLO = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {}}}
ONE = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
BASE = {"seed": 1, "max_tokens": 24, "temperature": 2}
TEMPLATE = "{{ messages[0].content }}{{ x }}{{ documents }}{{ enable_thinking }}{{ add_generation_prompt }}"
TO_END, TO_A = {"logit_bias": {tiny.END: 100}}, {"logit_bias": {64: 100}}
CALLING = {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required", "max_tokens": 200}
MORE_CALLS = {"logit_bias": {tiny.END: -100, tiny.OTHER_END: -100}}

# A value, and what else the body needs for it to matter.
SAMPLING = {
    "max_tokens": (3, {}),
    "min_tokens": (3, TO_END),
    "seed": (2, {}),
    "temperature": (0, {}),
    "top_k": (2, {}),
    "top_p": (0.1, {}),
    "min_p": (0.9, {}),
    "repetition_penalty": (100, {"temperature": 0}),
    "presence_penalty": (-2, {"temperature": 0}),
    "frequency_penalty": (-2, {"temperature": 0}),
    "logit_bias": ({"7": 100}, {}),
    "stop": ("a", TO_A),
    "stop_token_ids": ([64], TO_A),
    "bad": ("a", TO_A),
    "bad_words": (["aa"], TO_A),
    "bad_token_ids": ([64], TO_A),
    "allowed_token_ids": ([64], {}),
    "use_beam_search": (True, {}),
    "ignore_eos": (True, TO_END),
    "include_stop_str_in_output": (True, TO_A | {"stop": "a"}),
    "skip_special_tokens": (False, TO_END | {"ignore_eos": True}),
    "detokenize": (False, {}),
    "truncate_prompt_tokens": (1, {}),
    "stream": (True, {}),
    "timeout": (1e-6, {"max_tokens": 900, "ignore_eos": True}),
}
GUIDANCE = {
    "response_format": ({"type": "json_object"}, {}),
    "structured_outputs": ({"regex": "a"}, {}),
    "guided_json": (ONE, {}),
    "guided_regex": ("a", {}),
    "guided_choice": (["a"], {}),
    "guided_grammar": ('root ::= "a"', {}),
    "n": (2, {}),
    "stream_options": ({"include_usage": True}, {"stream": True}),
}
TEMPLATES = {
    "chat_template": (TEMPLATE, {}),
    "chat_template_kwargs": ({"x": 1}, {"chat_template": TEMPLATE}),
    "enable_thinking": (False, {"chat_template": TEMPLATE}),
}
TOKEN_FIELDS = {
    "return_token_ids": (True, {}),
    "return_tokens_as_token_ids": (True, {"logprobs": 1}),
    "prompt_logprobs": (0, {}),
}
EFFECTS = {
    "completions": GUIDANCE
    | TOKEN_FIELDS
    | {"prompt": ("Ho", {}), "logprobs": (1, {}), "echo": (True, {}), "max_completion_tokens": (3, {})},
    "chat/completions": GUIDANCE
    | TOKEN_FIELDS
    | TEMPLATES
    | {
        "messages": (HELLO * 2, {}),
        "prompt_token_ids": ([1], {}),
        "max_completion_tokens": (3, {}),
        "logprobs": (True, {}),
        "top_logprobs": (1, {"logprobs": True}),
        "tools": (CALLING["tools"], {}),
        "tool_choice": ("none", CALLING),
        "parallel_tool_calls": (False, CALLING | MORE_CALLS),
        "reasoning_effort": ("none", {"chat_template": TEMPLATE}),
        "reasoning": ({"effort": "none"}, {"chat_template": TEMPLATE}),
        "thinking": ({"type": "disabled"}, {"chat_template": TEMPLATE}),
        "functions": ([FUNCTION], {}),
        "function_call": ({"name": "f"}, {"functions": [FUNCTION]}),
        "add_generation_prompt": (False, {}),
        "continue_final_message": (True, {}),
        "documents": ([{"title": "a", "text": "b"}], {"chat_template": TEMPLATE}),
    },
    "responses": TEMPLATES
    | {
        "input": ("Ho", {}),
        "instructions": ("Be brief.", {}),
        "truncation": ("auto", {"input": [{"role": "user", "content": "a" * 490}] * 2}),
        "max_output_tokens": (3, {}),
        "tools": ([{"type": "function", **FUNCTION}], {}),
        "tool_choice": ({"type": "function", "name": "f"}, {"tools": [{"type": "function", **FUNCTION}]}),
        "parallel_tool_calls": (False, CALLING | MORE_CALLS | {"tools": [{"type": "function", **FUNCTION}]}),
        "text": ({"format": {"type": "json_schema", "name": "a", "schema": ONE}}, {}),
        "reasoning": ({"effort": "none"}, {"chat_template": TEMPLATE}),
    },
    "messages": TEMPLATES
    | {
        "messages": (HELLO * 2, {}),
        "system": ("Be brief.", {}),
        "stop_sequences": (["a"], TO_A),
        "tools": ([{"name": "f", "input_schema": ONE}], {}),
        "tool_choice": ({"type": "any"}, {"tools": [{"name": "f", "input_schema": ONE}]}),
        "thinking": ({"type": "disabled"}, {"chat_template": TEMPLATE}),
        "output_config": ({"format": {"type": "json_schema", "schema": ONE}}, {}),
        "output_format": ({"type": "json_schema", "schema": ONE}, {}),
    },
}
REFUSED = {
    "best_of": 3,
    "logits_processor": "f",
    "embedding_bias": [1],
    "return_context_logits": True,
    "return_generation_logits": True,
    "lora_request": {"lora_name": "a"},
    "priority": 7,
    "truncation_side": "right",
    "disaggregated_params": {"request_type": "context_only"},  # this server has no transceiver
}
REFUSED_BY = {
    "completions": {"suffix": "a"},  # this model has no tokens for it
    "chat/completions": {"thinking_token_budget": 1, "echo": True, "modalities": ["audio"]},
    "responses": {"thinking_token_budget": 1, "background": True, "conversation": "a", "top_logprobs": 1, "n": 2}
    | {"include": ["message.output_text.logprobs"], "previous_response_id": "a", "context_management": [{}]},
    "messages": {
        "thinking_token_budget": 1,
        "n": 2,
        "mcp_servers": [{}],
        "context_management": {"edits": [{}]},
        "thread": "a",
    },
}
# The last two do have effects, which other tests show: on the cache, and with a tokenizer that adds tokens.
NO_EFFECT = {"pad_id": 1, "length_penalty": 2, "early_stopping": True, "spaces_between_special_tokens": False}
NO_EFFECT |= dict.fromkeys(decoding.HINTS, "a") | {
    "return_perf_metrics": True,
    "cache_salt": "a",
    "model": "a",
    "request_id": "a",
    "add_special_tokens": True,
}
NO_EFFECT_ON = {
    "completions": {},
    "chat/completions": {
        "verbosity": "low",
        "web_search_options": {},
        "include_reasoning": False,
    },
    "responses": {"stream_options": {}, "max_tool_calls": 1, "store": False},
    "messages": dict.fromkeys(messages.FIELDS.hints, "a"),
}
PROMPTS = {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}}
APIS = {"completions": completions, "chat/completions": chat, "responses": responses, "messages": messages}
FIELDS = {route: {*api.FIELDS.declared, *api.FIELDS.harmless, *api.FIELDS.hints} for route, api in APIS.items()}


def post(server, route, fields):
    body = BASE | PROMPTS.get(route, {"messages": HELLO}) | fields
    return server.http.post(f"/v1/{route}", content=json.dumps(body))


def outcome(server, route, fields):
    """What was generated, without ids, times, the cache's share, or an echo of the request."""
    response = post(server, route, fields)
    assert response.status_code == 200, response.text
    if fields.get("stream"):
        return "stream", '"choices":[]' in response.text
    reply = response.json()
    said = json.dumps([reply.get(name) for name in ("choices", "output", "content", "prompt_logprobs")])
    return re.sub(r'"(call_)?id": "\w*"', "", said), reply["usage"].get("output_tokens")


@pytest.mark.parametrize("route", FIELDS)
def test_no_field_is_accepted_and_ignored(plain, route):
    effects, refused, no_effect = (
        SAMPLING | EFFECTS[route],
        REFUSED | REFUSED_BY[route],
        NO_EFFECT | NO_EFFECT_ON[route],
    )
    assert not FIELDS[route].union(bodies.SAMPLING_FIELDS).difference(effects, refused, no_effect)
    for name, (value, others) in effects.items():
        assert outcome(plain, route, others) != outcome(plain, route, others | {name: value}), name
    for name, value in (refused | {"temprature": 1}).items():
        response = post(plain, route, {name: value})
        assert response.status_code == 400 and name in response.json()["error"]["message"] + response.text, name
    nulls = dict.fromkeys({*effects, *refused} - {*BASE, "prompt", "input", "messages"})
    assert outcome(plain, route, no_effect) == outcome(plain, route, nulls) == outcome(plain, route, {})


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        ("n", 129, "128"),
        ("stop", ["x"] * 65, "64"),
        ("stop", "x" * 1025, "1024"),
        ("top_logprobs", 1025, "1024"),
        ("tools", [{"function": {"name": f"f{n}"}} for n in range(1025)], "1024"),
        ("tools", [{"function": {"name": "f", "parameters": nested(110)}}], "nested"),
        ("tools", [{"function": {"name": 'a"b'}}], "letters"),
        ("chat_template_kwargs", nested(130), "128"),
        ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}, "cannot set"),
        ("chat_template", "{% if", "broken"),
        ("tool_choice", "required", "no tools"),
    ],
    ids=range(11),
)
def test_a_limit_is_stated_with_its_field(plain, field, value, limit):
    response = post(plain, "chat/completions", {field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert limit in response.json()["message"]


PREFILL = [*HELLO, {"role": "assistant", "content": "{"}]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("completions", {"guided_regex": "ba", "stop_token_ids": [64]}, "stop_token_ids"),
        ("chat/completions", {"messages": PREFILL, "continue_final_message": True, "guided_json": ONE}, "continued"),
        ("messages", {"messages": PREFILL, "output_format": {"type": "json_schema", "schema": ONE}}, "continued"),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": "perhaps"}}, "enable_thinking"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "takes no images"),
        ("messages", {"max_tokens": "three"}, "max_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_cause(plain, route, fields, cause):
    response = post(plain, route, fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_number_or_a_switch_in_quotes_means_the_same(plain):
    assert post(plain, "messages", {"max_tokens": "3"}).json()["stop_reason"] == "max_tokens"
    off, quoted, on = (
        outcome(
            plain, "chat/completions", {"chat_template": TEMPLATE, "chat_template_kwargs": {"enable_thinking": enabled}}
        )
        for enabled in (False, "false", True)
    )
    assert off == quoted != on


def test_a_requests_template_stays_in_the_sandbox(plain):
    assert "unsafe" in post(plain, "chat/completions", {"chat_template": "{{ ''.__class__.__mro__[1] }}"}).text


EDGES = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2,
    0.5,
    1e-320,
    1e308,
    2**31,
    2**64,
    -(2**70),
    "",
    "a",
    "1",
    "nan",
    "\0",
    "é" * 300,
]
EDGES += ["none", "required", "<|end|>", [], [[]], [None], [""], [-1], [0, "a"], {}, [{}], {"type": ""}, {"1": 1e9}]
HISTORIES = {
    "completions": {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 2},
    "chat/completions": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "a"}]},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": CALLING["tools"]}},
    },
    "responses": {
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": {}}]}],
        "tool_choice": "required",
    },
    "messages": {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
        ],
        "tools": [{"name": "f", "input_schema": ONE}],
        "thinking": {"type": "enabled", "budget_tokens": 2},
    },
}


def mutate(rng, value):
    """An edge value in its place, or somewhere inside it."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.3:
        return rng.choice(EDGES)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutate(rng, value[key])
    return value


def fuzz(server, seed, rounds):
    rng, statuses, done = random.Random(seed), [], threading.Event()
    neighbour = {"prompt": "beside", "max_tokens": 200, "ignore_eos": True, "seed": 1, "logprobs": 1}
    alone, beside = server.complete(**neighbour).json()["choices"], []

    def keep_asking():
        while not done.is_set():
            beside.append(server.complete(**neighbour).json()["choices"])

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        for route in list(FIELDS) * rounds:
            examples = {name: value for name, (value, _) in (SAMPLING | EFFECTS[route]).items()}
            examples |= REFUSED | REFUSED_BY[route] | NO_EFFECT_ON[route] | NO_EFFECT | HISTORIES[route]
            for name in [*sorted(FIELDS[route] | bodies.SAMPLING_FIELDS), *list(HISTORIES[route]) * 4]:
                fields = {"max_tokens": 2, "timeout": 0.5, "stream": rng.random() < 0.3}
                fields |= HISTORIES[route] if name in HISTORIES[route] else {}
                response = post(server, route, fields := fields | {name: mutate(rng, examples.get(name))})
                assert response.status_code in (200, 400), (route, fields, response.text)
                statuses.append(response.status_code)
    finally:
        done.set()
        thread.join()
    assert beside and all(choices == alone for choices in beside)
    assert min(map(statuses.count, (200, 400))) > len(statuses) / 10
    assert "Traceback" not in server.log, server.log.partition("Traceback")[2][:8000]


def test_edge_values_harm_nobody(plain):
    fuzz(plain, seed=0, rounds=1)


@pytest.mark.soak
def test_many_more_edge_values_harm_nobody(plain, thinker):
    fuzz(plain, seed=1, rounds=30)
    fuzz(thinker, seed=2, rounds=30)
