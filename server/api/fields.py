"""Which fields a route knows, and what becomes of the others.

Front ends add fields of their own, so a field that nobody here has heard of is ignored. But one that looks like a
typing error is refused, and so is one that asks for an output which the route cannot give.
"""

from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any
from urllib.parse import quote

from msgspec import Struct, structs

from ...protocol.errors import RequestError
from ..engine.params import PYTHON_ONLY, SamplingParams
from .bodies import SAMPLING_FIELDS, Json, MaxTokens
from .decoding import HINTS, decode_fields, split_body

UNKNOWN = "unknown_parameter"  # as an error's code
MAX_EDITS = 2
MAX_NAME_CHARACTERS = 64
MAX_NAMES_IN_HEADER = 16
NULL = memoryview(b"null")
IDLE = {*PYTHON_ONLY, "pad_id", "spaces_between_special_tokens", "return_perf_metrics"}  # of the sampling parameters
ASKS_FOR_NOTHING = (b"false", b"0", b'""', b"[]", b"{}")

# Other servers and other routes have these, and the answer would be wrong without them. Each comes with a remedy.
LEAVE_OUT = "leave it out"
LACKING_IN_GENERATION = {
    **dict.fromkeys(("prompt_embeds", "audio", "container", "vllm_xargs", "repetition_detection"), LEAVE_OUT),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "return_hidden_states"), LEAVE_OUT),
    **dict.fromkeys(("no_repeat_ngram_size", "top_p_min", "beam_search_diversity_rate", "stop_regex"), LEAVE_OUT),
    **dict.fromkeys(("logits_processors", "custom_logit_processor"), "use logit_bias or guided decoding"),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), "use disaggregated_params, or a router"),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_new_tokens"), "use max_tokens"),
    **dict.fromkeys(
        (
            *("response_format", "structured_outputs", "structural_tag", "output_config", "output_format", "text"),
            *("guided_decoding", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            *("guided_whitespace_pattern", "grammar", "json_schema", "regex", "ebnf"),
        ),
        "use this API's own field: response_format, text.format or output_config.format",
    ),
    **dict.fromkeys(
        ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "prompt_token_ids", "tools", "functions"),
        "see which API has it in /openapi.json",
    ),
    **dict.fromkeys(("system", "instructions"), "put it in a system message"),
    "logprob_token_ids": "ask for the best logprobs",
    "return_prompt_text": "ask /tokenize and /detokenize",
    "previous_response_id": "use /v1/responses",
    "suffix": "use /v1/completions",
    "stop_sequences": "use stop",
    "end_id": "use stop_token_ids",
    "lora_path": "name the adapter in model",
}

# The names that the request which is being read has had ignored. Whoever wants to know them sets a list.
ignored_fields: ContextVar[list[str]] = ContextVar("ignored_fields")


@dataclass(frozen=True, eq=False)
class RequestFields:
    """The top of one kind of body."""

    name: str
    types: tuple[type[Struct], ...]
    samples: bool = False  # it also has the sampling parameters
    hints: Collection[str] = ()  # accepted and ignored, beside those of every route
    harmless: Mapping[str, Any] = field(default_factory=dict)  # unsupported, each with the one value that is accepted
    lacking: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def declared(self) -> dict[str, structs.FieldInfo]:
        sampling = [info for info in structs.fields(SamplingParams) if info.name in SAMPLING_FIELDS]
        found = [*sampling, *structs.fields(MaxTokens)] if self.samples else []
        found += [info for kind in self.types for info in structs.fields(kind)]
        return {info.name: info for info in found if info.name not in self.harmless}

    @cached_property
    def offered(self) -> dict[str, structs.FieldInfo]:
        """The fields that do something, for suggestions and for the OpenAPI file."""
        return {name: info for name, info in self.declared.items() if name not in IDLE}

    def read(self, data: bytes) -> tuple[Json, list[str]]:
        """Returns the declared fields that are not null, and the names of the unknown ones, which are not decoded."""
        wanted = {}
        unknown = []
        for name, text in split_body(data).items():
            if name in self.declared or name in self.harmless:
                wanted[name] = text
            elif name not in HINTS and name not in self.hints and text != NULL:
                self._check_can_be_ignored(name, text)
                unknown.append(quote(name[:MAX_NAME_CHARACTERS], safe=""))
        fields = decode_fields(wanted)
        for name, accepted in self.harmless.items():
            if fields.pop(name, accepted) != accepted:
                raise RequestError(f"{name} is not supported; leave it out", name)
        return fields, unknown

    def _check_can_be_ignored(self, name: str, text: memoryview) -> None:
        if name in self.lacking:
            if text not in ASKS_FOR_NOTHING:
                raise RequestError(f"{name} is not supported on this route; {self.lacking[name]}", name, UNKNOWN)
        elif meant := self._nearest(name.lower()):
            raise RequestError(f"unknown field `{name}`; did you mean `{meant}`?", name, UNKNOWN)

    def _nearest(self, name: str) -> str | None:
        """At most half of a field may be edited, or every short name would be a slip for `n`."""
        for edits in range(MAX_EDITS + 1):
            for known in self.offered:
                if 2 * edits <= len(known) and is_within(edits, name, known):
                    return known
        return None


def is_within(edits: int, first: str, second: str) -> bool:
    """An edit adds, drops or replaces one character."""
    if abs(len(first) - len(second)) > edits:
        return False
    if not edits or first == second:
        return first == second
    same = len(list(takewhile(bool, map(eq, first, second))))
    return any(is_within(edits - 1, first[same + a :], second[same + b :]) for a, b in ((0, 1), (1, 0), (1, 1)))


def as_header(names: list[str]) -> bytes:
    return ", ".join(names[:MAX_NAMES_IN_HEADER] + ["..."] * (len(names) > MAX_NAMES_IN_HEADER)).encode()
