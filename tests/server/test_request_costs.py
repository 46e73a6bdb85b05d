"""A request's cost in the front process is bounded by what it uses. Work is counted here; the benchmarks time it."""

import json
import sys
import tracemalloc

import msgspec
import pytest
import trio

from actors_engine import RequestError
from actors_engine.actors.output.detokenizer import Detokenizer
from actors_engine.protocol.config.server import ChatConfig
from actors_engine.protocol.messages import TextOptions
from actors_engine.server.api.routes import READERS
from actors_engine.server.api.service import ApiService
from support.local import local_runtime

MIB = 2**20
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
EMPTY_LISTS = b"[" + b"[]," * 2**20 + b"[]]"


@pytest.fixture(scope="module")
def service(checkpoint):
    """It reads requests, but runs none."""

    async def load():
        async with runtime.open():
            pass

    runtime = local_runtime(checkpoint(), num_threads=1)
    trio.run(load)
    return ApiService(runtime, ChatConfig())


def read(service, route, body):
    """The reply or the refusal, and the most memory that it took in Python."""
    data = msgspec.json.encode(body)
    tracemalloc.start()
    try:
        outcome = READERS[route](service, data)
    except RequestError as error:
        outcome = error
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return outcome, peak


def calls_made_by(function):
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_an_ignored_field_is_not_decoded(service):
    answer, peak = read(service, COMPLETIONS, {"prompt": "a", "metadata": msgspec.Raw(EMPTY_LISTS)})
    assert len(answer.choices) == 1 and peak < 4 * MIB


def earlier_call(arguments, name="f"):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


def tool_with(examples):
    return HELLO | {"tools": [{"function": {"name": "f", "parameters": {"examples": msgspec.Raw(examples)}}}]}


TOO_LARGE = {
    "a field": (CHAT, lambda: HELLO | {"documents": msgspec.Raw(EMPTY_LISTS)}, "JSON elements; the limit is 524288"),
    "an unsupported field": (CHAT, lambda: HELLO | {"modalities": msgspec.Raw(EMPTY_LISTS)}, "JSON elements"),
    "a schema as text": (CHAT, lambda: HELLO | {"guided_json": EMPTY_LISTS.decode()}, "JSON elements"),
    "earlier calls": (CHAT, lambda: {"messages": [earlier_call(EMPTY_LISTS.decode())]}, "history of calls has"),
    "a name that templates repeat": (CHAT, lambda: {"messages": [earlier_call("{}", "a" * 2000)]}, "over 1024 char"),
    "what templates indent": (CHAT, lambda: tool_with(b"[" * 90 + b"0," * 50_000 + b"0" + b"]" * 90), "too deep"),
    "a number": (CHAT, lambda: tool_with(b"9" * 4000), "more than 400 digits"),
    "a number in a call": (CHAT, lambda: {"messages": [earlier_call("9" * 4000)]}, "more than 400 digits"),
    "a field's bytes": (CHAT, lambda: tool_with(b'"%s"' % (b"a" * 9 * MIB)), "bytes; the limit is 8388608"),
    "fields": (CHAT, lambda: HELLO | dict.fromkeys(map(str, range(300_000))), "more than 1024 fields"),
    "ids": (COMPLETIONS, lambda: {"prompt": [300] * 3_000_000}, "3000000 tokens; the limit is 2097152"),
    "ids in a list": (COMPLETIONS, lambda: {"prompt": [[1], [1] * 3_000_000]}, "the limit is 2097152"),
    "lists of ids": (COMPLETIONS, lambda: {"prompt": msgspec.Raw(EMPTY_LISTS)}, "lists; the limit is 65536"),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_what_is_too_large_is_refused_before_it_is_decoded(service, kind):
    route, body, complaint = TOO_LARGE[kind]
    refusal, peak = read(service, route, body())
    assert complaint in str(refusal) and peak < 30 * MIB


def test_a_text_is_measured_in_bytes_before_it_is_tokenised(service):
    refusal, _ = read(service, COMPLETIONS, {"prompt": "😀" * 2_500_000, "truncate_prompt_tokens": 10})
    assert "10000000 bytes of text" in str(refusal) and refusal.code == "context_length_exceeded"


def test_a_string_that_is_too_long_for_a_text_is_never_used_in_part(service):
    long = "a" * 9 * MIB
    image = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": long}}]}
    assert len(read(service, CHAT, {"messages": [image]})[0].choices) == 1
    for route, body in [(COMPLETIONS, {"prompt": long}), (CHAT, {"messages": [{"role": "user", "content": long}]})]:
        assert "bytes of text; the limit is" in str(read(service, route, body | {"truncate_prompt_tokens": 1})[0])


def test_a_long_prompt_keeps_only_the_tokens_that_are_used(service):
    answer, peak = read(service, COMPLETIONS, {"prompt": "ab" * 500_000 + "xyz", "truncate_prompt_tokens": 4})
    assert service.runtime.tokenizer.decode(answer.job.requests[0].prompt) == "bxyz" and peak < 8 * MIB


@pytest.mark.parametrize("prompt", [[300] * 2**19, [[300] * 2**19]], ids=["alone", "in a list"])
def test_the_ids_of_a_long_prompt_do_not_each_become_an_object(service, prompt):
    answer, peak = read(service, COMPLETIONS, {"prompt": prompt, "truncate_prompt_tokens": 2})
    assert answer.job.requests[0].prompt == (300, 300) and peak < 16 * MIB


@pytest.mark.parametrize("prompt", [[2**63], [-(2**70)], [[1], [2**70]], [1] * 2**17 + [2**63]], ids=len)
def test_an_id_beyond_64_bits_is_refused(service, prompt):
    refusal, _ = read(service, COMPLETIONS, {"prompt": prompt})
    assert refusal.param == "prompt" and "Expected `int`" in str(refusal)


@pytest.mark.parametrize(
    "prompt",
    [[[1], 2], [1, [2]], [[1], 2, [3]], [[[1]]], [[1], [None]], [[1], []], [[2**70]], [[1.5]], [[-1]]],
    ids=str,
)
def test_lists_of_ids_that_are_malformed_are_refused(service, prompt):
    assert read(service, COMPLETIONS, {"prompt": prompt})[0].param == "prompt"


def test_lists_of_ids_may_be_spaced_in_any_way(service):
    answer = READERS[COMPLETIONS](service, json.dumps({"prompt": [[1, 300], [2]]}, indent="\t").encode())
    assert [request.prompt for request in answer.job.requests] == [(1, 300), (2,)]


def test_parameters_are_checked_once_for_a_list_of_prompts(service):
    def calls(prompts, bad_words):
        body = json.dumps({"prompt": ["a"] * prompts, "bad": ["a"] * bad_words}).encode()
        return calls_made_by(lambda: READERS[COMPLETIONS](service, body))

    calls(1, 1)
    assert calls(40, 100) - calls(40, 1) < 2 * (calls(1, 100) - calls(1, 1))


def test_each_prompt_of_a_list_has_a_seed_of_its_own(service):
    answer, _ = read(service, COMPLETIONS, {"prompt": ["a", "a"], "n": 2})
    seeds = [[submit.task.sampling.seed for submit in request.submits] for request in answer.job.requests]
    assert seeds[0][0] == seeds[0][1] != seeds[1][0] == seeds[1][1]


def test_a_tokens_work_does_not_grow_with_what_is_held_back():
    def calls(length):
        detokenizer = Detokenizer(TextOptions((*(f"ab{'a' * length}{n}" for n in range(63)), "a" * length + "c")))
        assert detokenizer.push(b"a" * length) == ""
        return calls_made_by(lambda: detokenizer.push(b"a"))

    assert calls(1000) == calls(10)


def test_an_echo_has_a_limit_on_its_logprobs(service):
    refusal, _ = read(service, COMPLETIONS, {"prompt": [1] * 1000, "echo": True, "logprobs": 20, "n": 128})
    assert "2688000 logprobs; the limit is 2097152" in str(refusal)


async def test_other_tasks_run_while_a_large_reply_is_written(checkpoint):
    async def work_between_turns():
        while True:
            before = sys.getallocatedblocks()
            await trio.lowlevel.checkpoint()
            allocated.append(sys.getallocatedblocks() - before)

    allocated = []
    runtime = local_runtime(checkpoint(), num_threads=1)
    body = json.dumps({"prompt": [1] * 500, "echo": True, "logprobs": 20, "n": 8, "max_tokens": 1}).encode()
    async with runtime.open(), trio.open_nursery() as nursery:
        answer = READERS[COMPLETIONS](ApiService(runtime, ChatConfig()), body)
        await answer.start("id")
        await runtime.system.clients.wait_until_idle()
        nursery.start_soon(work_between_turns)
        pieces = await answer.whole()
        nursery.cancel_scope.cancel()
    assert len(allocated) > 8 and max(allocated) < 20_000
    assert [len(choice["logprobs"]["tokens"]) for choice in json.loads(b"".join(pieces))["choices"]] == [501] * 8


@pytest.mark.parametrize(
    "fields", [{"a" * MIB: 1}, {"tool_choice": "a" * MIB}, {"messages": [{"role": "a" * MIB}]}], ids=range(3)
)
def test_an_error_is_brief_whatever_it_quotes(plain, fields):
    refusal = plain.http.post(CHAT, json=HELLO | fields)
    assert refusal.status_code == 400 and len(refusal.content) < 3000
