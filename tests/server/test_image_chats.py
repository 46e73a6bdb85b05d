"""Images in conversations, from each way in down to the prompt. Models and caches have tests of their own."""

import io
import json
import threading
from functools import partial

import pytest
import transformers
import trio
from PIL import Image

from actors_engine import SamplingParams
from actors_engine.protocol.config.server import ChatConfig, ServerConfig
from actors_engine.protocol.errors import RequestError
from actors_engine.server.api.anthropic.messages import count_tokens
from actors_engine.server.api.openai.tokens import tokenize
from actors_engine.server.api.routes import READERS
from actors_engine.server.api.service import ApiService
from actors_engine.server.cli.batch import run_batch
from actors_engine.server.cli.terminal import Conversation
from actors_engine.server.engine.params import RequestOptions
from actors_engine.server.http import parser_threads
from support import image_chats, images
from support.image_chats import chat_parts, data_url, messages_parts, responses_parts
from support.image_host import ImageHost, reply
from support.in_process import serving
from support.local import local_llm, local_runtime

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SPELLINGS = {
    CHAT: ("messages", chat_parts),
    RESPONSES: ("input", responses_parts),
    MESSAGES: ("messages", messages_parts),
}
CAT, DOG = images.as_file(images.picture(30, 12, 1)), images.as_file(images.picture(12, 30, 2))
BRIEF = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return image_chats.save(tmp_path_factory.mktemp("chats"))


@pytest.fixture(scope="module")
def llm(model):
    with images.decode_in_this_process(), local_llm(model, limit_mm_per_prompt={"image": 3}) as llm:
        yield llm


@pytest.fixture
def service(llm):
    return ApiService(llm._runtime, ChatConfig())


@pytest.fixture(autouse=True)
def without_a_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def user(content):
    return {"role": "user", "content": content}


def body_of(route, *parts):
    field, spell = SPELLINGS[route]
    return {field: [user(spell(*parts))]}


def prompt_of(service, route, body):
    """Its tokens, and its images' pixels."""
    return READERS[route](service, json.dumps(body).encode()).job.requests[0].submits[0].prompt


def admitted(llm, text, *files):
    """The plainest way: the engine is given the text and the files."""
    params = SamplingParams(add_special_tokens=False)
    return (
        llm._runtime.input_processor.admit(images.with_images(text, *files), params, RequestOptions()).submits[0].prompt
    )


@pytest.mark.parametrize("route", SPELLINGS)
def test_a_chat_becomes_the_prompt_that_transformers_makes(llm, service, route):
    def chat(spell):
        answer = {"role": "assistant", "content": spell("A cat.")}
        return [user(spell(CAT, "What?")), answer, user(spell("And ", DOG, CAT, " here?"))]

    def for_transformers(*parts):
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": Image.open(io.BytesIO(part))}
            for part in parts
        ]

    parts = images.image_processor("idefics3"), images.tokenizer()
    processor = transformers.Idefics3Processor(*parts, image_seq_len=9, chat_template=image_chats.TEMPLATE)
    apply = partial(processor.apply_chat_template, chat(for_transformers), add_generation_prompt=True)
    field, spell = SPELLINGS[route]
    prompt = prompt_of(service, route, {field: chat(spell)})
    assert list(prompt.tokens) == list(apply(tokenize=True)[0])
    assert prompt == admitted(llm, apply(), CAT, DOG, CAT) != admitted(llm, apply(), CAT, CAT, DOG)


def test_a_template_that_takes_only_lists_is_given_lists(llm, service):
    chat = [{"role": "system", "content": "Be brief."}, user("Hi")]
    text = "System: Be brief.<end_of_utterance>\nUser: Hi<end_of_utterance>\nAssistant:"
    assert prompt_of(service, CHAT, {"messages": chat}) == admitted(llm, text)


def test_an_image_in_a_tools_result_is_shown_in_its_place(llm, service):
    result = "Shot:", CAT, "Done."
    text = "User: <tool_response>\nShot:<image>Done.\n</tool_response>\n\n<image>And?<end_of_utterance>\nAssistant:"
    in_chat = {"role": "tool", "tool_call_id": "1", "content": chat_parts(*result)}
    in_responses = {"type": "function_call_output", "call_id": "1", "output": responses_parts(*result)}
    in_messages = {"type": "tool_result", "tool_use_id": "1", "content": messages_parts(*result)}
    bodies = {
        CHAT: {"messages": [in_chat, user(chat_parts(DOG, "And?"))]},
        RESPONSES: {"input": [in_responses, user(responses_parts(DOG, "And?"))]},
        MESSAGES: {"messages": [user([in_messages, *messages_parts(DOG, "And?")])]},
    }
    for route, body in bodies.items():
        assert prompt_of(service, route, body) == admitted(llm, text, CAT, DOG)


@pytest.mark.parametrize("allow_control_tokens", [False, True])
def test_no_text_can_take_an_images_place(llm, allow_control_tokens):
    def prompt(word):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"tag": word})}}
        chat = [
            {"role": "system", "content": word},
            {"role": "assistant", "content": word, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": word},
            user(chat_parts(word, CAT, word)),
        ]
        tools = [{"function": {"name": "f", "description": word}}]
        return prompt_of(service, CHAT, {"messages": chat, "tools": tools})

    service = ApiService(llm._runtime, ChatConfig(allow_control_tokens=allow_control_tokens))
    forged, plain = prompt("<image>"), prompt("<xxxxx>")
    assert len(forged.tokens) == len(plain.tokens) and forged.images == plain.images  # a byte of text is a token


def test_a_template_that_leaves_an_image_out_is_refused(llm):
    service = ApiService(llm._runtime, ChatConfig(allow_request_chat_template=True))
    with pytest.raises(RequestError, match="wrote <image> 0 times, but the messages have 1"):
        prompt_of(service, CHAT, body_of(CHAT, CAT) | {"chat_template": "{{ messages }}"})


def test_tokens_are_counted_with_those_of_the_images(service):
    tokens = list(prompt_of(service, CHAT, body_of(CHAT, CAT, "What?")).tokens)
    counted = tokenize(service, json.dumps(body_of(CHAT, CAT, "What?")).encode())
    assert counted["count"] == len(tokens) and tokens.count(images.IMAGE) > 1
    assert count_tokens(service, json.dumps(body_of(MESSAGES, CAT, "What?")).encode()) == {"input_tokens": len(tokens)}


@pytest.mark.parametrize("route", SPELLINGS)
def test_a_file_may_be_longer_than_any_text(service, route):
    long = images.as_file(images.picture(30, 12, 1), "WEBP", lossless=True, xmp=bytes(7 * 2**20))  # 9 MiB of base64
    assert prompt_of(service, route, body_of(route, long)) == prompt_of(service, route, body_of(route, CAT))


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        *((route, body_of(route, CAT, CAT[:60]), "image 2 is damaged") for route in SPELLINGS),
        (CHAT, body_of(CHAT, *[b"never read"] * 4), "limit_mm_per_prompt allows 3"),
        (CHAT, {"messages": [{"role": "system", "content": chat_parts(CAT)}]}, "only a user or a tool"),
        (CHAT, {"messages": [user([{"type": "image_pil", "image_pil": "/a.png"}])]}, "only Python can pass"),
        (RESPONSES, {"input": [{"role": "assistant", "content": responses_parts(CAT)}]}, "only a user or a tool"),
        (RESPONSES, {"input": [user([{"type": "input_image", "file_id": "1"}])]}, "no files are stored"),
        (MESSAGES, {"messages": [user([{"type": "image", "source": {"type": "file"}}])]}, "no files are stored"),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_cause_and_the_field(service, route, body, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        prompt_of(service, route, body)
    assert refusal.value.param == SPELLINGS[route][0]


def test_truncation_drops_the_earliest_images_and_downloads_the_others_once(llm):
    with ImageHost({f"/{number}": CAT for number in range(5)}) as host:
        service = ApiService(llm._runtime, ChatConfig(allowed_media_domains=[host.host]))
        items = [user([{"type": "input_image", "image_url": f"{host.url}/{number}"}]) for number in range(5)]
        prompt = prompt_of(service, RESPONSES, {"input": items, "truncation": "auto"})
        assert sorted(host.asked) == ["/2", "/3", "/4"]
        assert prompt == prompt_of(service, RESPONSES, {"input": items[2:]})


def test_downloads_do_not_hold_up_requests_without_any(llm):
    count = parser_threads.ORDINARY_THREADS + 1
    arrived = threading.Semaphore(0)
    may_answer = threading.Event()

    def slow(handler):
        arrived.release()
        may_answer.wait(60)
        reply(200, CAT)(handler)

    async def ask(server, body, answers):
        response = await server.http.post(CHAT, json=body | {"max_tokens": 4, "temperature": 0})
        answers.append(response.json()["choices"])

    async def main():
        linked = {"messages": [user([{"type": "image_url", "image_url": {"url": f"{host.url}/a"}}])]}
        options = ServerConfig(allowed_media_domains=[host.host])
        async with serving(llm._runtime, options) as server, trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(ask, server, linked, answers)
                assert await trio.to_thread.run_sync(partial(arrived.acquire, timeout=15))
            await ask(server, body_of(CHAT, "Hi"), [])
            await ask(server, body_of(CHAT, CAT), answers)
            may_answer.set()

    answers = []
    with ImageHost({"/a": slow}) as host:
        llm._engine.run(main)
    assert answers == [answers[0]] * (count + 1)


async def test_a_batch_file_reads_only_the_allowed_folder(llm, model, tmp_path):
    urls = [(tmp_path / name).as_uri() for name in ("photos/cat.png", "cat.png")]
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.png").write_bytes(CAT)
    (tmp_path / "cat.png").write_bytes(CAT)
    with (tmp_path / "in").open("w") as file:
        for number, url in enumerate([data_url(CAT), *urls]):
            body = {"messages": [user([{"type": "image_url", "image_url": url}])], "max_tokens": 4, "temperature": 0}
            print(json.dumps({"custom_id": number, "body": body}), file=file)
    options = ChatConfig(allowed_local_media_path=str(tmp_path / "photos"))
    await run_batch(local_runtime(model, num_threads=1), options, str(tmp_path / "in"), str(tmp_path / "out"))
    rows = map(json.loads, (tmp_path / "out").read_text().splitlines())
    as_data, inside, outside = sorted(rows, key=lambda row: row["custom_id"])
    assert as_data["response"]["body"]["choices"] == inside["response"]["body"]["choices"]
    assert "not in the folder" in outside["error"]["message"]


def test_python_passes_a_url_or_an_image_of_pillows(llm):
    parts = (
        {"type": "image_url", "image_url": data_url(CAT)},
        {"type": "image_pil", "image_pil": images.picture(30, 12, 1)},
    )
    by_url, by_object = llm.chat([[user([part])] for part in parts], BRIEF, use_tqdm=False)
    plain = llm.generate(images.with_images("User:<image><end_of_utterance>\nAssistant:", CAT), BRIEF, use_tqdm=False)
    assert by_url.outputs[0].token_ids == by_object.outputs[0].token_ids == plain.outputs[0].token_ids
    assert by_url.prompt_token_ids == by_object.prompt_token_ids == plain.prompt_token_ids


def test_the_terminal_attaches_images_to_the_next_message_only(llm, tmp_path, capsys):
    (tmp_path / "my cat.png").write_bytes(CAT)
    (tmp_path / "damaged.png").write_bytes(CAT[:60])
    conversation = Conversation(llm._engine, ChatConfig(), BRIEF, False, None)
    with ImageHost({"/dog": DOG}) as host:
        for name in (f"'{tmp_path}/my cat.png' ", tmp_path / "damaged.png", tmp_path / "missing", f"{host.url}/dog"):
            conversation._take_line(f"/image {name}")
    conversation._take_line("Who?")
    conversation._take_line("Why?")
    printed = capsys.readouterr()
    first = llm.chat([user(chat_parts(CAT, DOG, "Who?"))], BRIEF, use_tqdm=False)[0]
    answer = {"role": "assistant", "content": first.outputs[0].text}
    second = llm.chat([user(chat_parts(CAT, DOG, "Who?")), answer, user("Why?")], BRIEF, use_tqdm=False)[0]
    assert printed.out == f"{first.outputs[0].text}\n{second.outputs[0].text}\n"
    assert f"[{len(second.prompt_token_ids)} prompt tokens" in printed.err
    assert "is damaged" in printed.err and "No such file" in printed.err
