"""A real server, through the official client."""

import time

import openai
import pytest
import trio_websocket

from support import schemas, tiny
from support.processes import Server, eventually

HELLO = [{"role": "user", "content": "Hi"}]
SEEDED = {"model": "any", "seed": 5, "max_tokens": 40, "n": 2}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 128}


@pytest.fixture(scope="module")
def server(checkpoint):
    with Server(checkpoint(), "--max-batch-size", 2, "--max_queue_size", 127) as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("llama", 1024)]


def test_a_completion_is_its_stream_folded(client):
    asked = SEEDED | {"prompt": ["Hi", "héllo"], "logprobs": 2}
    client.completions.create(**asked)  # so that both find the cache warm
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, **STREAMED)
    assert last.usage == whole.usage
    assert whole.usage.prompt_tokens == 8
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, column in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == column


def test_a_chat_is_its_stream_folded_and_its_template_completed(client):
    asked = SEEDED | {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
    client.chat.completions.create(**asked)
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, **STREAMED)
    completion = client.completions.create(prompt="<user>Hi<|end|><assistant>", **SEEDED)
    assert last.usage == whole.usage == completion.usage
    for choice in whole.choices:
        opening, *parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert opening.delta.role == "assistant"
        assert (
            "".join(p.delta.content for p in parts) == choice.message.content == completion.choices[choice.index].text
        )
        assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_other_spellings_mean_the_same(client, server):
    plain = client.chat.completions.create(messages=HELLO, **SEEDED).choices
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "tool_calls": None}]
    respelled = SEEDED | {"max_tokens": None, "max_completion_tokens": 40.0, "stop": None, "user": "me", "tools": []}
    assert client.chat.completions.create(messages=parts, **respelled).choices == plain
    assert (
        server.http.post("/v1/completions", content=b'\xef\xbb\xbf{"prompt": [1], "max_tokens": 1}').status_code == 200
    )


def test_hits_show_in_the_usage_and_a_salt_keeps_tenants_apart(server):
    def cached(**salt):
        reply = server.complete(prompt=[9, 8] * 25, max_tokens=1, n=2, **salt).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [
        0,
        49,
        0,
        0,
        49,
    ]


ONE = {"const": [1]}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "one", "strict": True, "schema": ONE}}},
        {"response_format": {"type": "json_schema", "json_schema": ONE}},
        {"response_format": {"type": "json", "schema": ONE}},
        {"response_format": {"type": "json_object", "schema": ONE}},
        {"response_format": {"type": "regex", "regex": r"\[1]"}},
        {"response_format": {"type": "ebnf", "ebnf": 'root ::= "[1]"'}},
        {"structured_outputs": {"json": '{"const": [1]}', "regex": None}, "response_format": {"type": "text"}},
        {"structured_outputs": {"choice": ["[1]"]}},
        {"guided_json": ONE},
        {"guided_regex": r"\[1]"},
        {"guided_choice": ["[1]"]},
        {"guided_grammar": 'root ::= "[1]"'},
    ],
)
def test_every_spelling_of_a_constraint(server, fields):
    assert "".join(server.complete(prompt="a", **fields).json()["choices"][0]["text"].split()) == "[1]"
    assert (
        "".join("".join(event["choices"][0]["text"] for event in server.events(prompt="a", **fields)).split()) == "[1]"
    )


def test_json_objects_and_structural_tags(server):
    def text(bias, **response_format):
        body = {"prompt": "a", "max_tokens": 4, "logit_bias": {tiny.byte_tokenizer().convert_tokens_to_ids(bias): 100}}
        return server.complete(**body, response_format=response_format).json()["choices"][0]["text"]

    tags = {"structures": [{"begin": "@x", "schema": {"const": 1}, "end": ";"}], "triggers": ["@"]}
    assert text("}", type="json_object") == "{}"
    assert text("@", type="structural_tag", **tags).startswith("@x")


def test_the_clients_parse(client):
    reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=schemas.Cat, seed=1)
    assert reply.choices[0].message.parsed.kind == "cat"


def test_logit_bias_and_stop_tokens(server):
    (choice,) = server.complete(prompt=[1], logit_bias={"7": 100}, stop_token_ids=[7]).json()["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", 7)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("completions", {}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [1, "a"]}, "prompt"),
        ("completions", {"prompt": [2**70]}, "prompt"),
        ("completions", {"prompt": [[1], [tiny.VOCAB]], "stream": True}, "prompt"),
        ("completions", {"prompt": ["a", "b"], "n": 128}, "prompt"),
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "top_p": 2}, "top_p"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "stop": ["x"] * 65}, "stop"),
        ("completions", {"prompt": "a", "priority": 7}, "priority"),
        ("completions", {"prompt": "a", "guided_regex": "(", "stream": True}, "guided_regex"),
        (
            "completions",
            {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema_": {}}}},
            "response_format",
        ),
        ("completions", {"prompt": "a", "guided_json": "{"}, "guided_json"),
        ("completions", {"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        ("completions", {"prompt": "a", "response_format": {"type": "yaml"}}, "response_format"),
        ("completions", {"prompt": "a", "response_format": {"type": "json", "schema": {"not": {}}}}, "response_format"),
        ("completions", {"prompt": "a", "structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": HELLO * 20_000}, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "contnet": "Hi"}]}, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"messages": HELLO, "max_token": 2}, "max_token"),
    ],
)
def test_a_bad_field_is_named(server, route, body, param):
    response = server.http.post(f"/v1/{route}", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"stop":' + b"[" * 10**5, b'{"n": 1e999}'],
    ids=range(7),
)
def test_a_body_that_is_not_json_is_refused(server, body):
    assert server.http.post("/v1/completions", content=body).status_code == 400


def test_limits(server, client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="any", prompt=[1] * 1024)
    assert refusal.value.code == "context_length_exceeded"
    for route, status in (("/v1/completions", 413), ("/v2/nothing", 404)) * 2:  # and the connection lives on
        assert server.http.post(route, content=b" " * (33 << 20), timeout=20).status_code == status
    assert client.models.retrieve("llama").id == "llama"
    assert server.http.get("/v2/nothing").json()["error"]["message"] == "Not Found: GET /v2/nothing"


@pytest.mark.parametrize("streamed", [True, False])
def test_a_full_queue_says_so_and_a_client_that_leaves_makes_room(server, streamed):
    def probe():
        return server.complete(prompt="a", n=2, timeout=0.01)

    def probe_beside_a_large_request():
        with server.raw_request(ENDLESS | {"stream": streamed}):
            time.sleep(0.1)  # if the probe comes first all the same, it is let in, and we try again
            return (response := probe()).status_code == 429 and response

    server.runner.suspend()
    try:
        assert eventually(probe_beside_a_large_request, 10).headers["Retry-After"] == "1"
        accepted = eventually(lambda: (response := probe()).status_code == 200 and response, 10)
        assert accepted.json()["choices"][0]["finish_reason"] == "timeout"
    finally:
        server.runner.resume()


@pytest.mark.parametrize(("path", "status"), [("/elsewhere", 404), ("/health", 400)])
async def test_a_websocket_that_is_not_taken_gets_an_ordinary_refusal(plain, path, status):
    with pytest.raises(trio_websocket.ConnectionRejected) as refusal:
        async with trio_websocket.open_websocket("127.0.0.1", plain.port, path, use_ssl=False):
            pass
    assert refusal.value.status_code == status
