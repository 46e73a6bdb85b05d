"""The largest request of each kind that the limits allow. Each can be made at a share of that size."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

BODY = 32 * 2**20 - 1000
TEXT = 8 * 2**20 - 1000
ELEMENTS = 2**19 - 100
IDS = 2**21
SEQUENCES = 4351  # all that the queue holds beside the stream
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SENTENCE = "The quick brown fox jumps over the lazy dog, and 12 others.\n"
LETTER_A = 81
HELLO = [{"role": "user", "content": "Hello"}]
CUT = {"truncate_prompt_tokens": 10, "max_tokens": 1}  # what the front does is all that is of interest

Json = dict[str, Any]


class Kind(NamedTuple):
    route: str
    size: int
    fields: Callable[[int], Json]  # for a size
    status: int = 200
    through_a_router: bool = False

    def body(self, share: float) -> bytes:
        return msgspec.json.encode(self.fields(max(int(self.size * share), 1)))


def repeated(unit: str, size: int) -> str:
    """Of so many bytes."""
    return unit * max(size // len(unit.encode()), 1)


def ids(count: int) -> list[int]:
    return random.Random(0).choices(range(1000, 49152), k=count)


def conversation(messages: int) -> list[Json]:
    text = repeated(SENTENCE, 480)
    return [{"role": ("assistant", "user")[number % 2], "content": text} for number in range(messages)]


def earlier_calls(count: int) -> list[Json]:
    arguments = msgspec.json.encode({"lines": list(range(50))}).decode()
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}]}
    return [call, {"role": "tool", "tool_call_id": "1", "content": SENTENCE}] * count


def tools(count: int) -> list[Json]:
    properties = {f"argument_{n}": {"type": "string", "description": repeated(SENTENCE, 180)} for n in range(16)}
    return [{"function": {"name": f"tool_{n}", "parameters": {"properties": properties}}} for n in range(count)]


def with_an_image(size: int) -> Json:
    image = {"type": "image_url", "image_url": {"url": "A" * size}}
    return {"messages": [*HELLO, {"role": "tool", "content": [image]}]} | CUT


def scored(tokens: int) -> Json:
    return {"messages": HELLO, "n": 128, "max_tokens": tokens, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


def held_back(length: int) -> Json:
    stops = [f"{'a' * length}{number:02}" for number in range(64)]
    return {"prompt": "a", "n": 128, "max_tokens": length + 100, "logit_bias": {LETTER_A: 100}, "stop": stops}


KINDS = {
    "An ignored field of 11 million lists": Kind(
        COMPLETIONS, BODY // 3, lambda size: {"prompt": "a", "metadata": [()] * size} | CUT
    ),
    "A field of 174,000 lists": Kind(
        CHAT, ELEMENTS // 3, lambda size: {"messages": HELLO, "chat_template_kwargs": {"a": [()] * size}} | CUT
    ),
    "A field of 262,000 keys": Kind(
        CHAT,
        ELEMENTS // 2,
        lambda size: {"messages": HELLO, "chat_template_kwargs": {"a": dict.fromkeys(map(str, range(size)))}} | CUT,
    ),
    "8 MiB of prose": Kind(COMPLETIONS, TEXT, lambda size: {"prompt": repeated(SENTENCE, size)} | CUT),
    "8 MiB of digits": Kind(COMPLETIONS, TEXT, lambda size: {"prompt": repeated("7", size)} | CUT),
    "8 MiB of four-byte characters": Kind(COMPLETIONS, TEXT, lambda size: {"prompt": repeated("𝄞", size)} | CUT),
    "32 MiB of text, refused": Kind(
        COMPLETIONS, BODY // 2, lambda size: {"prompt": repeated("\n", size) + "𝄞"}, status=400
    ),
    "2 million token ids": Kind(COMPLETIONS, IDS, lambda size: {"prompt": ids(size)} | CUT),
    "16 million token ids, refused": Kind(COMPLETIONS, BODY // 2, lambda size: {"prompt": [1] * size}, status=400),
    "4,351 prompts of ids, 32 MiB": Kind(COMPLETIONS, SEQUENCES, lambda size: {"prompt": [ids(1300)] * size} | CUT),
    "4,351 prompts of text, 32 MiB": Kind(
        COMPLETIONS,
        SEQUENCES,
        lambda size: {"prompt": [repeated(SENTENCE, 7500)] * size, "bad": ["a"] * 1024} | CUT,
    ),
    "4,351 prompts of one letter": Kind(COMPLETIONS, SEQUENCES, lambda size: {"prompt": ["a"] * size} | CUT),
    "An image of 32 MiB in a tool's result": Kind(CHAT, BODY, with_an_image),
    "128 choices of 131,000 tokens of prompt": Kind(
        COMPLETIONS, 131_000, lambda size: {"prompt": ids(size), "n": 128, "max_tokens": 1}
    ),
    "The same, through a router": Kind(
        COMPLETIONS, 131_000, lambda size: {"prompt": ids(size), "n": 128, "max_tokens": 1}, through_a_router=True
    ),
    "16,384 messages": Kind(CHAT, 16_384, lambda size: {"messages": conversation(size)} | CUT),
    "16,384 items on Responses": Kind("/v1/responses", 16_384, lambda size: {"input": conversation(size)} | CUT),
    "16,384 messages on Messages": Kind("/v1/messages", 16_384, lambda size: {"messages": conversation(size)} | CUT),
    "8,192 earlier calls": Kind(CHAT, 8192, lambda size: {"messages": earlier_calls(size)} | CUT),
    "310,000 control tokens in a message": Kind(
        CHAT, 310_000, lambda size: {"messages": [{"role": "user", "content": "<|im_end|>" * size}]} | CUT
    ),
    "1,024 tools, 4 MiB, and 128 choices": Kind(
        CHAT, 1024, lambda size: {"messages": HELLO, "tools": tools(size), "n": 128} | CUT
    ),
    "8 MiB of tools, echoed in a Responses stream": Kind(
        "/v1/responses",
        TEXT,
        lambda size: {"input": "a", "tools": [{"type": "web_search", "a": "a" * size}], "stream": True} | CUT,
    ),
    "A schema of 1 MiB": Kind(
        COMPLETIONS, 262_000, lambda size: {"prompt": "a", "guided_json": {"examples": [123] * size}} | CUT
    ),
    "64 stop strings of 1,024, held back": Kind(COMPLETIONS, 1022, held_back),
    "An echo of 2 million logprobs": Kind(
        COMPLETIONS, 3120, lambda size: {"prompt": ids(size), "n": 32, "echo": True, "logprobs": 20, "max_tokens": 1}
    ),
    "A reply of 256 MiB of logprobs": Kind(CHAT, 1100, scored),
    "The same, streamed": Kind(CHAT, 1100, lambda size: scored(size) | {"stream": True}),
    "/tokenize, 8 million tokens": Kind(
        "/tokenize", TEXT, lambda size: {"prompt": repeated("7", size), "return_token_strs": True}
    ),
    "/detokenize, 2 million tokens": Kind("/detokenize", IDS, lambda size: {"tokens": ids(size)}),
}
