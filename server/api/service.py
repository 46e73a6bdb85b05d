"""What the APIs share: an engine under a name, and the one way from a prompt or a turn to its requests."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...protocol.config.server import ChatConfig
from ...protocol.constraints import ReplySpec, Thought
from ...protocol.errors import RequestError
from ...protocol.formats import THINKS_UNASKED
from ...protocol.formats.thinking import ThinkingState
from ..engine.cancellation import cancellable
from ..engine.guided import PARAM, GuidedDecodingParams
from ..engine.images import PARAM as IMAGE_PARAM
from ..engine.metrics import Metrics
from ..engine.params import SamplingParams
from ..engine.requests import IDS_AT_ONCE, PromptInput, Request, convert
from ..engine.runtime import Runtime
from ..log import log
from .adapters import ModelNames
from .bodies import Body, Json, TemplateBody, naming
from .chat.image_places import ImagePlaces, without_images_from_tools
from .chat.prompts import PromptBuilder
from .chat.turn_size import check_turn
from .chat.turns import Turn
from .fields import RequestFields, ignored_fields
from .images.reader import ImageReader
from .response_store import ResponseStore

TAIL_TOKENS = 16  # of a prompt; they say whether it ends in a thought
MAX_LOGGED_FIELDS = 64  # clients choose their names
BEAM_DEFAULTS = {"length_penalty": 1.0, "early_stopping": False}  # as in TensorRT-LLM, where Python has others
EFFORT = "reasoning_effort"  # as templates call it
IMAGES_IN_PROMPT = {IMAGE_PARAM: "prompt"}  # for errors: a request has no field for its images
EFFORT_LEVEL = re.compile(r"\w{1,32}")


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    streamed: bool
    may_call: bool = False  # the model may call tools
    generates: bool = True  # else the one token that each sequence must make is thrown away
    model: str = ""  # the name that the reply carries, if that may not be the served model's
    request_id: str | None = None  # as the body has it


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with one placeholder for each image
    images: Sequence[Any] = ()

    def as_input(self) -> PromptInput:
        return {"prompt": self.text, "multi_modal_data": {"image": self.images}} if self.images else self.text


class ApiService:
    def __init__(
        self, runtime: Runtime, options: ChatConfig, vllm_metrics: bool = False, response_store_size: int = 0
    ) -> None:
        self.runtime = runtime
        self.responses = ResponseStore(response_store_size)
        self.errors = Counter[int]()  # requests that were refused or failed, by their status
        self._vllm_metrics = vllm_metrics
        self._given = options
        self._image_reader = ImageReader(options)
        self._mentioned: set[str] = set()
        self._logged_fields: set[str] = set()

    @cached_property
    def options(self) -> ChatConfig:
        """Once the runtime is open: a router learns of the model from its servers."""
        return self.runtime.chat_options(self._given)

    @property
    def name(self) -> str:
        return self.options.served_model_name or ""

    @cached_property
    def model_names(self) -> ModelNames:
        return ModelNames(self.name, self.runtime.input_processor.adapters)

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self.runtime, self.name, self.errors, self._vllm_metrics)

    @cached_property
    def sampling_defaults(self) -> Json:
        """Unlike one from Python, a request over HTTP samples unless it says otherwise."""
        return {"temperature": 1.0} | self.runtime.input_processor.model.sampling_defaults.as_params()

    def describe(self) -> dict[str, object]:
        """For the summary at the start."""
        builder = self._default_prompt_builder
        markers = f"{builder.format.thinking.begin}...{builder.format.thinking.end}"
        return {
            "chat_format": builder.format.name,
            "thoughts": markers if self._splits_thoughts(builder) else "in_text",
        } | ({"adapters": len(names) - 1} if len(names := self.model_names.all()) > 1 else {})

    def read(self, data: bytes, known: RequestFields) -> Json:
        """Returns a body's fields, and reports those that are ignored because they are unknown."""
        fields, unknown = known.read(data)
        ignored_fields.get([]).extend(unknown)
        for name in unknown:
            if name in self._logged_fields:
                continue
            if len(self._logged_fields) >= MAX_LOGGED_FIELDS:
                self._warn_once("requests have more unknown fields, which only their X-Ignored-Fields headers name")
                break
            self._logged_fields.add(name)
            self._warn_once(f"requests have the unknown field `{name}`, which is ignored")
        return fields

    def ignore(self, what: str) -> None:
        """For what would change the output, but whose refusal would lock a client out."""
        self._warn_once(f"requests ask for {what}, which is ignored")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._mentioned:
            self._mentioned.add(warning)
            log.warning("%s; this is said only once", warning)

    def complete(
        self,
        prompts: Sequence[PromptInput],
        body: Body,
        sampling: Json,
        guided: GuidedDecodingParams | None,
        reply: ReplySpec | None = None,
        turn_end: int | None = None,
    ) -> Job:
        sampling = {"temperature": self.sampling_defaults["temperature"]} | BEAM_DEFAULTS | sampling
        generates = sampling["max_tokens"] != 0
        params = convert(sampling if generates else sampling | {"max_tokens": 1}, SamplingParams)
        if len(prompts) * params.n > (limit := self.runtime.input_processor.limits.capacity):
            raise RequestError(
                f"{len(prompts)} prompts with n={params.n} exceed the queue's {limit} sequences", "prompt"
            )
        params.guided_decoding = guided
        options = body.request_options
        model, options.lora_request = self.model_names.choose(body.model, body.lora_request)
        requests = self.runtime.input_processor.admit_all(prompts, params, options, reply, turn_end)
        return Job(
            requests,
            body.stream,
            may_call=bool(reply and reply.calls),
            generates=generates,
            model=model,
            request_id=body.request_id,
        )

    def answer(
        self,
        turn: Turn,
        body: TemplateBody,
        sampling: Json,
        guided: GuidedDecodingParams | None,
        tokens: list[int] | None = None,
    ) -> Job:
        """With `tokens`, the client has applied the template itself."""
        self.runtime.input_processor.check_generates()
        turn = self._with_defaults(turn)
        builder = self._prompt_builder(body)
        if body.thinking_token_budget is not None and not self._splits_thoughts(builder):
            raise RequestError("thinking_token_budget needs a server with --reasoning_parser", "thinking_token_budget")
        if turn.thinking_budget is not None and not self._splits_thoughts(builder):
            self.ignore("a thinking budget, without a --reasoning_parser")
        budget = turn.thinking_budget if body.thinking_token_budget is None else body.thinking_token_budget
        calls = turn.calls()
        if calls and sampling.get("detokenize") is False:
            raise RequestError("tools need detokenize to be true", "detokenize")
        if tokens is None:
            prompt = self.prompt(turn, body)
            prompt_end = prompt.text
        elif any(message.images for message in turn.messages if message.role == "user"):
            raise RequestError("images cannot be given with prompt_token_ids; leave those out", "prompt")
        else:
            prompt_end = self.runtime.tokenizer.decode(
                self.runtime.input_processor.token_ids(tokens[-TAIL_TOKENS:], "prompt")
            )
        state = self._thinking_state(builder, turn, body, prompt_end)
        begun = state is ThinkingState.IN_THOUGHT
        if turn.continues and not begun and guided and (guided.json is not None or guided.json_object):
            raise RequestError("JSON cannot be enforced on a continued assistant's message; leave one out", PARAM)
        thought = None if state is ThinkingState.IN_ANSWER else Thought(begun, budget)
        reply = builder.format.reply_spec(thought, calls, turn.continues)
        if calls and calls.required and not reply:
            raise RequestError("this model cannot call a tool within a continued assistant's message", "tool_choice")
        sampling = {"add_special_tokens": False} | sampling  # the template writes them
        given = prompt.as_input() if tokens is None else tokens
        with naming(IMAGES_IN_PROMPT):
            return self.complete([given], body, sampling, guided, reply, builder.template.turn_end)

    def prompt(self, turn: Turn, body: TemplateBody) -> ChatPrompt:
        places = self._image_places
        turn = turn if places else without_images_from_tools(turn)
        with naming(IMAGES_IN_PROMPT):
            self.runtime.input_processor.images.check_count(len(turn.images))
        if not places:
            return ChatPrompt(self.render(turn, body))
        if any(image.detail not in (None, "auto") for image in turn.images):
            self.ignore("a level of detail for an image")
        images = self._image_reader.read_all(turn.images) if turn.images else ()
        text = self.render(places.escape(turn), body)
        places.check(text, len(images))
        return ChatPrompt(text, images)

    def tokenize(self, prompt: ChatPrompt, add_special_tokens: bool) -> Iterable[list[int]]:
        """Returns the tokens that the model would read, in windows."""
        tokenizer = self.runtime.tokenizer
        if not prompt.images:
            return tokenizer.encode_in_parts(prompt.text, add_special_tokens)
        unexpanded = tokenizer.encode(prompt.text, add_special_tokens)
        with naming(IMAGES_IN_PROMPT):
            tokens, _ = self.runtime.input_processor.images.expand(unexpanded, prompt.images)
        return (list(tokens[start : start + IDS_AT_ONCE]) for start in range(0, len(tokens), IDS_AT_ONCE))

    def render(self, turn: Turn, body: TemplateBody) -> str:
        turn = self._with_defaults(turn)
        builder = self._prompt_builder(body)
        variables = self._effort_variable(builder, turn) | body.variables(turn.thinking)
        is_large = check_turn(turn, variables)
        if turn.tools and builder.traits.has_other_call_format:
            self._warn_once(
                f"the chat template does not write tool calls as the tool parser {builder.format.name} reads them, "
                "so the prompt asks for that format instead; the model may call tools less well than in its own"
            )
        shown = turn if self.options.allow_control_tokens else turn.escaped(builder.control_tokens)
        with cancellable() if is_large else contextlib.nullcontext():
            prompt = builder.render(shown, variables)
        if variables.get("thinking") is False and not turn.continues:  # the template may have no switch
            state = self._thinking_state(builder, turn, body, prompt)
            return builder.format.thinking.switch_off(prompt, state, builder.template.source)
        return prompt

    def _with_defaults(self, turn: Turn) -> Turn:
        """A request that names a level of effort has said that it wants thoughts."""
        if turn.effort is not None:
            return turn
        thinking = self.options.default_thinking if turn.thinking is None else turn.thinking
        return replace(turn, thinking=thinking, effort=self.options.default_reasoning_effort)

    def _effort_variable(self, builder: PromptBuilder, turn: Turn) -> Json:
        if turn.effort is None:
            return {}
        if EFFORT not in builder.template.source:
            if turn.effort != "none":  # which switches thinking off
                self.ignore("a level of effort that the chat template does not read")
            return {}
        if not EFFORT_LEVEL.fullmatch(turn.effort):  # the template writes it into the system's message
            raise RequestError("the reasoning effort must be one word, such as low, medium or high", EFFORT)
        return {EFFORT: builder.template.detected_format.effort(turn.effort)}

    def _thinking_state(self, builder: PromptBuilder, turn: Turn, body: TemplateBody, prompt: str) -> ThinkingState:
        syntax = builder.format.thinking
        if not self._splits_thoughts(builder):
            return ThinkingState.IN_ANSWER
        if turn.continues:
            return syntax.state_in_message(prompt, turn.messages[-1].text)
        return syntax.state_after_prompt(
            prompt,
            usual_prompt=lambda: builder.template.simplest_prompt(body.variables(turn.thinking)),
            thinks_unasked=self.options.reasoning_parser in THINKS_UNASKED,
        )

    def _splits_thoughts(self, builder: PromptBuilder) -> bool:
        if builder.format.always_splits_thoughts:
            return True
        return self._model_thinks if self.options.reasoning_parser == "auto" else bool(self.options.reasoning_parser)

    @cached_property
    def _model_thinks(self) -> bool:
        builder = self._default_prompt_builder
        marker = builder.format.thinking.end
        return marker in builder.template.source or len(self.runtime.tokenizer.encode(marker, False)) == 1

    @cached_property
    def _image_places(self) -> ImagePlaces | None:
        """None if the model takes no images."""
        vision = self.runtime.input_processor.model.vision
        return ImagePlaces(vision, self.runtime.tokenizer) if vision and vision.most_images else None

    def _prompt_builder(self, body: TemplateBody) -> PromptBuilder:
        if body.chat_template is None:
            return self._default_prompt_builder
        if not self.options.allow_request_chat_template:
            raise RequestError("chat_template needs a server with --allow_request_chat_template", "chat_template")
        return PromptBuilder(self.runtime.tokenizer, self.options, body.chat_template)

    @cached_property
    def _default_prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(self.runtime.tokenizer, self.options)
