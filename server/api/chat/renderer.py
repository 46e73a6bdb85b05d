"""From a turn to its prompt, and to what the reply may hold. The chat APIs and `LLM.chat` all come through here."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ....protocol.config.server import ChatConfig
from ....protocol.constraints import ReplySpec, Thought
from ....protocol.errors import RequestError
from ....protocol.formats import THINKS_UNASKED
from ....protocol.formats.thinking import ThinkingState
from ...engine.cancellation import cancellable
from ...engine.guided import PARAM, GuidedDecodingParams
from ...engine.images import PARAM as IMAGE_PARAM
from ...engine.prompt_reader import PromptInput
from ...engine.runtime import Runtime
from ...engine.token_ids import IDS_AT_ONCE
from ..bodies import Json, TemplateBody, naming
from ..images.reader import ImageReader
from ..notices import Notices
from .image_places import ImagePlaces, without_images_from_tools
from .prompts import PromptBuilder
from .turn_size import check_turn
from .turns import Turn

TAIL_TOKENS = 16  # of a prompt; they say whether it ends in a thought
EFFORT = "reasoning_effort"  # as templates call it
EFFORT_LEVEL = re.compile(r"\w{1,32}")
IMAGES_IN_PROMPT = {IMAGE_PARAM: "prompt"}  # for errors: a request has no field for its images


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with one placeholder for each image
    images: Sequence[Any] = ()

    def as_input(self) -> PromptInput:
        return {"prompt": self.text, "multi_modal_data": {"image": self.images}} if self.images else self.text


class PreparedTurn(NamedTuple):
    prompt: PromptInput
    reply: ReplySpec | None
    turn_end: int | None


class ChatRenderer:
    def __init__(self, runtime: Runtime, options: ChatConfig, notices: Notices) -> None:
        self._runtime = runtime
        self._given = options
        self._notices = notices
        self._image_reader = ImageReader(options)

    def describe(self) -> dict[str, object]:
        """For the summary at the start."""
        builder = self._default_prompt_builder
        markers = f"{builder.format.thinking.begin}...{builder.format.thinking.end}"
        return {
            "chat_format": builder.format.name,
            "thoughts": markers if self._splits_thoughts(builder) else "in_text",
        }

    def prepare(
        self, turn: Turn, body: TemplateBody, guided: GuidedDecodingParams | None, tokens: list[int] | None
    ) -> PreparedTurn:
        """With `tokens`, the client has applied the template itself."""
        turn = self._with_defaults(turn)
        builder = self._prompt_builder(body)
        budget = self._thinking_budget(builder, turn, body)
        calls = turn.calls()
        prompt: PromptInput
        if tokens is None:
            rendered = self.prompt(turn, body)
            prompt = rendered.as_input()
            prompt_end = rendered.text
        elif any(message.images for message in turn.messages if message.role == "user"):
            raise RequestError("images cannot be given with prompt_token_ids; leave those out", "prompt")
        else:
            prompt = tokens
            tail = self._runtime.input_processor.token_ids(tokens[-TAIL_TOKENS:], "prompt")
            prompt_end = self._runtime.tokenizer.decode(tail)
        state = self._thinking_state(builder, turn, body, prompt_end)
        begun = state is ThinkingState.IN_THOUGHT
        if turn.continues and not begun and guided and (guided.json is not None or guided.json_object):
            raise RequestError("JSON cannot be enforced on a continued assistant's message; leave one out", PARAM)
        thought = None if state is ThinkingState.IN_ANSWER else Thought(begun, budget)
        reply = builder.format.reply_spec(thought, calls, turn.continues)
        if calls and calls.required and not reply:
            raise RequestError("this model cannot call a tool within a continued assistant's message", "tool_choice")
        return PreparedTurn(prompt, reply, builder.template.turn_end)

    def prompt(self, turn: Turn, body: TemplateBody) -> ChatPrompt:
        places = self._image_places
        turn = turn if places else without_images_from_tools(turn)
        with naming(IMAGES_IN_PROMPT):
            self._runtime.input_processor.images.check_count(len(turn.images))
        if not places:
            return ChatPrompt(self.render(turn, body))
        if any(image.detail not in (None, "auto") for image in turn.images):
            self._notices.ignore("a level of detail for an image")
        images = self._image_reader.read_all(turn.images) if turn.images else ()
        text = self.render(places.escape(turn), body)
        places.check(text, len(images))
        return ChatPrompt(text, images)

    def tokenize(self, prompt: ChatPrompt, add_special_tokens: bool, salt: str | None) -> Iterable[list[int]]:
        """Returns the tokens that the model would read, in windows."""
        tokenizer = self._runtime.tokenizer
        if not prompt.images:
            return tokenizer.encode_in_parts(prompt.text, add_special_tokens)
        unexpanded = tokenizer.encode(prompt.text, add_special_tokens)
        with naming(IMAGES_IN_PROMPT):
            tokens, _ = self._runtime.input_processor.images.expand(unexpanded, prompt.images, salt or "")
        return (list(tokens[start : start + IDS_AT_ONCE]) for start in range(0, len(tokens), IDS_AT_ONCE))

    def render(self, turn: Turn, body: TemplateBody) -> str:
        turn = self._with_defaults(turn)
        builder = self._prompt_builder(body)
        variables = self._effort_variable(builder, turn) | body.variables(turn.thinking)
        is_large = check_turn(turn, variables)
        if turn.tools and builder.traits.has_other_call_format:
            self._notices.warn(
                f"the chat template does not write tool calls as the tool parser {builder.format.name} reads them, "
                "so the prompt asks for that format instead; the model may call tools less well than in its own"
            )
        shown = turn if self._options.allow_control_tokens else turn.escaped(builder.control_tokens)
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
        thinking = self._options.default_thinking if turn.thinking is None else turn.thinking
        return replace(turn, thinking=thinking, effort=self._options.default_reasoning_effort)

    def _thinking_budget(self, builder: PromptBuilder, turn: Turn, body: TemplateBody) -> int | None:
        if body.thinking_token_budget is not None and not self._splits_thoughts(builder):
            raise RequestError("thinking_token_budget needs a server with --reasoning_parser", "thinking_token_budget")
        if turn.thinking_budget is not None and not self._splits_thoughts(builder):
            self._notices.ignore("a thinking budget, without a --reasoning_parser")
        return turn.thinking_budget if body.thinking_token_budget is None else body.thinking_token_budget

    def _effort_variable(self, builder: PromptBuilder, turn: Turn) -> Json:
        if turn.effort is None:
            return {}
        if EFFORT not in builder.template.source:
            if turn.effort != "none":  # which switches thinking off
                self._notices.ignore("a level of effort that the chat template does not read")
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
            thinks_unasked=self._options.reasoning_parser in THINKS_UNASKED,
        )

    def _splits_thoughts(self, builder: PromptBuilder) -> bool:
        if builder.format.always_splits_thoughts:
            return True
        return self._model_thinks if self._options.reasoning_parser == "auto" else bool(self._options.reasoning_parser)

    @cached_property
    def _model_thinks(self) -> bool:
        builder = self._default_prompt_builder
        marker = builder.format.thinking.end
        return marker in builder.template.source or len(self._runtime.tokenizer.encode(marker, False)) == 1

    @cached_property
    def _image_places(self) -> ImagePlaces | None:
        """None if the model takes no images."""
        vision = self._runtime.input_processor.model.vision
        return ImagePlaces(vision, self._runtime.tokenizer) if vision and vision.most_images else None

    def _prompt_builder(self, body: TemplateBody) -> PromptBuilder:
        if body.chat_template is None:
            return self._default_prompt_builder
        if not self._options.allow_request_chat_template:
            raise RequestError("chat_template needs a server with --allow_request_chat_template", "chat_template")
        return PromptBuilder(self._runtime.tokenizer, self._options, body.chat_template)

    @cached_property
    def _default_prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(self._runtime.tokenizer, self._options)

    @cached_property
    def _options(self) -> ChatConfig:
        """Once the runtime is open: a router learns of the model from its servers."""
        return self._runtime.chat_options(self._given)
