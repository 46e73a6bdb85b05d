"""Reading a request's body, as far as all the APIs agree."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from ...protocol.errors import RequestError
from ..engine.adapters import LoRARequest
from ..engine.params import PYTHON_ONLY, RequestOptions, SamplingParams
from ..engine.validation import convert, refuse_fields

Json = dict[str, Any]
ThinkingBudget = Annotated[int, Meta(ge=0, le=2**31)]
AnyBody = TypeVar("AnyBody", bound=Struct)

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
REQUEST_ID = re.compile(r"^[!-~]([ -~]{0,198}[!-~])?(?!\n)$")  # what a header can carry unchanged
ENCODED_STATE = "encoded_opaque_state"  # in base64
HARMLESS: Json = {"truncation_side": "left"}  # in all the APIs that generate
SAMPLING_FIELDS = set(SamplingParams.__struct_fields__) - {
    *("logprobs", "prompt_logprobs", "guided_decoding", "structured_outputs"),  # each API reads these in its own way
    *("end_id", "additional_model_outputs"),
}


class MaxTokens(Struct):
    max_tokens: Annotated[int, Meta(ge=0)] | None = None  # unlike in Python, it may be 0


class ThinkingSwitches(Struct):
    """The two names under which templates look for the switch of thinking."""

    enable_thinking: bool | None = None
    thinking: bool | None = None


class ThinkingOptions(Struct):
    """As Anthropic has it."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: ThinkingBudget | None = None


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: Any = None  # it matters only where it can name an adapter
    lora_request: LoRARequest | None = None
    stream: bool = False
    priority: float = 0.5
    timeout: float | None = None
    cache_salt: str | None = None
    disaggregated_params: Json | None = None
    request_id: Annotated[str, Meta(pattern=REQUEST_ID.pattern)] | None = None

    @property
    def request_options(self) -> RequestOptions:
        given = self.disaggregated_params or {}
        hand_over = {("opaque_state" if name == ENCODED_STATE else name): value for name, value in given.items()}
        return convert(
            {
                "priority": self.priority,
                "timeout": self.timeout,
                "cache_salt": self.cache_salt,
                "disaggregated_params": hand_over,
            },
            RequestOptions,
        )


class TemplateBody(Body, kw_only=True):
    """Of the APIs that hold a conversation."""

    chat_template: str | None = None
    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    thinking_token_budget: ThinkingBudget | None = None

    def variables(self, thinking: bool | None) -> Json:
        """For the template. `thinking` is the switch that this API defines, and counts last."""
        try:
            given = convert(self.chat_template_kwargs, ThinkingSwitches)
        except RequestError as error:
            raise RequestError(f"chat_template_kwargs.{error}", "chat_template_kwargs") from None
        switches = self.enable_thinking, given.enable_thinking, given.thinking, thinking
        if (chosen := next((switch for switch in switches if switch is not None), None)) is None:
            return self.chat_template_kwargs
        return self.chat_template_kwargs | dict.fromkeys(ThinkingSwitches.__struct_fields__, chosen)


def split_fields(fields: Json, kind: type[AnyBody]) -> tuple[Json, AnyBody]:
    """The sampling parameters, which always include `max_tokens`, and the rest."""
    others = {name: value for name, value in fields.items() if name not in SAMPLING_FIELDS}
    given = {name: value for name, value in fields.items() if name in SAMPLING_FIELDS}
    length = convert({"max_tokens": given.pop("max_tokens", None)}, MaxTokens)
    checked = convert(given, SamplingParams)
    refuse_fields(checked, PYTHON_ONLY, "is supported only in Python")
    return {name: getattr(checked, name) for name in given} | {"max_tokens": length.max_tokens}, convert(others, kind)


@contextlib.contextmanager
def naming(names: Mapping[str, str | None]) -> Iterator[None]:
    """Errors name the field that the client sent, not the one that it stands for."""
    try:
        yield
    except RequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise
