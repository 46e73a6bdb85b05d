"""Going on from a response, and fetching and deleting one."""

import openai
import pytest

from actors_engine.protocol.config.server import ServerConfig
from actors_engine.server.api.response_store import ResponseStore, StoredResponse
from support import tiny
from support.in_process import serving
from support.local import local_runtime

LETTERS = dict.fromkeys(tiny.byte_tokenizer().encode("abcdefgh"), 100)
SHORT = {"max_output_tokens": 6, "seed": 1, "logit_bias": LETTERS}
NO_ARGUMENTS = {"type": "object", "properties": {}}


@pytest.fixture
def responses(plain, oai):
    return oai(plain).responses


@pytest.fixture
def create(responses):
    return lambda input, **fields: responses.create(input=input, extra_body=SHORT, **fields)


def user(text):
    return {"role": "user", "content": text}


def outcome(response):
    return response.usage.input_tokens, response.output_text


def test_a_chain_of_responses_is_the_whole_history(create, responses):
    first = create("One", instructions="These are not carried over.")
    second = create("Two", previous_response_id=first.id)
    responses.delete(first.id)
    third = create([user("Three")], previous_response_id=second.id)
    whole = create([user("One"), *first.output, user("Two"), *second.output, user("Three")])
    assert outcome(third) == outcome(whole) != outcome(create("Three"))
    assert (third.previous_response_id, third.store) == (second.id, True)


def test_a_result_answers_a_stored_call(responses, create):
    tools = [{"type": "function", "name": "f", "parameters": NO_ARGUMENTS}]
    first = responses.create(input="One", tools=tools, tool_choice={"type": "function", "name": "f"}, temperature=0)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "2"}
    whole = create([user("One"), *first.output, result])
    assert outcome(create([result], previous_response_id=first.id)) == outcome(whole)


@pytest.mark.parametrize("kind", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_its_item(create, kind):
    (item,) = create("One").output
    assert outcome(create([user("One"), kind | {"id": item.id}, user("Two")])) == outcome(
        create([user("One"), item, user("Two")])
    )
    for id in (item.id[:-1] + "1", "msg_elsewhere"):
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            create([kind | {"id": id}])


def test_a_response_can_be_fetched_until_it_is_deleted(create, responses):
    whole = create("One")
    streamed = list(create("One", stream=True))[-1].response
    assert [responses.retrieve(whole.id), responses.retrieve(streamed.id)] == [whole, streamed]
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        responses.retrieve(whole.id, stream=True)
    responses.delete(whole.id)
    for again in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            again(whole.id)


def test_nothing_is_kept_with_store_false(create, responses):
    first = create("One")
    unstored = create("Two", previous_response_id=first.id, store=False)
    assert unstored.store is False
    with pytest.raises(openai.NotFoundError, match="store: false"):
        responses.retrieve(unstored.id)


def test_stored_items_count_towards_the_limits_of_a_body(plain):
    def respond(**fields):
        return plain.http.post("/v1/responses", json=SHORT | fields).json()

    padded = [user("One") | {"unread": [0] * 300_000}]
    first = respond(input=padded)
    assert "JSON elements" in respond(input=padded, previous_response_id=first["id"])["error"]["message"]


async def test_a_restart_loses_them_and_the_error_says_so(checkpoint):
    runtime = local_runtime(checkpoint(), num_threads=1)

    async def respond(options, **fields):
        async with serving(runtime, options) as server:
            return (await server.http.post("/v1/responses", json={"input": "One"} | SHORT | fields)).json()

    async with runtime.open():
        id = (await respond(ServerConfig()))["id"]
        error = (await respond(ServerConfig(), previous_response_id=id))["error"]
        assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")
        assert "lost at a restart" in error["message"]
        assert (await respond(ServerConfig(response_store_size=0)))["store"] is False


def test_a_full_store_drops_what_was_used_longest_ago():
    response = StoredResponse([b"a" * 1000], [b"b" * 1000], [b"c" * 1000])
    store = ResponseStore(3 * response.nbytes)
    for id in "abc":
        store.add(id, response)
    store.get("a")
    store.add("d", response)
    store.add("huge", StoredResponse([], [b"a" * store.capacity], []))
    assert [id for id in [*"abcd", "huge"] if store.get(id)] == list("acd")
    store.delete("c")
    store.add("e", response)
    assert [id for id in "abcde" if store.get(id)] == list("ade")
