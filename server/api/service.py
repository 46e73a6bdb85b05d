"""What the APIs share: an engine under a name, and the one way from a prompt or a turn to its requests."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...protocol.config.server import ChatConfig
from ...protocol.constraints import AFTER_THOUGHT, THOUGHT_BEGINS, THOUGHT_ENDS, Calls, Thought
from ...protocol.errors import RequestError
from ..engine.abandoning import stoppable
from ..engine.front import Front, log
from ..engine.guided import PARAM, GuidedDecodingParams
from ..engine.metrics import Metrics
from ..engine.params import SamplingParams
from ..engine.requests import Prompt, Request, convert
from .bodies import Body, Json, TemplateBody
from .chat.prompts import Prompter
from .chat.turn_size import check_turn
from .chat.turns import Turn

TAIL = 16  # tokens of a prompt that say whether it ends in a thought


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    streamed: bool
    calls: Calls | None = None
    thought: Thought | None = None
    constrained: bool = False
    generates: bool = True  # else the one token that each sequence must make is thrown away


class Service:
    def __init__(self, runtime: Front, options: ChatConfig) -> None:
        self.runtime = runtime
        self._given = options
        self._mentioned: set[str] = set()

    @cached_property
    def options(self) -> ChatConfig:
        """Once the runtime is open: a router learns of the model from its servers."""
        return self.runtime.chat_options(self._given)

    @property
    def name(self) -> str:
        return self.options.served_model_name or ""

    @cached_property
    def metrics(self) -> Metrics:
        return Metrics(self.runtime, self.name)

    def ignore(self, what: str) -> None:
        """For what would change the output, but whose refusal would lock a client out."""
        self._warn_once(f"requests ask for {what}, which is ignored")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._mentioned:
            self._mentioned.add(warning)
            log.warning("%s; this is said only once", warning)

    def complete(
        self,
        prompts: Sequence[Prompt],
        body: Body,
        sampling: Json,
        guided: GuidedDecodingParams | None,
        calls: Calls | None = None,
        thought: Thought | None = None,
    ) -> Job:
        generates = sampling["max_tokens"] != 0
        params = convert(sampling if generates else sampling | {"max_tokens": 1}, SamplingParams)
        if len(prompts) * params.n > (limit := self.runtime.gate.limits.capacity):
            raise RequestError(
                f"{len(prompts)} prompts with n={params.n} exceed the queue's {limit} sequences", "prompt"
            )
        params.guided_decoding = guided
        requests = self.runtime.gate.admit_all(prompts, params, body.handling, calls, thought)
        return Job(requests, body.stream, calls, thought, guided is not None, generates)

    def answer(
        self,
        turn: Turn,
        body: TemplateBody,
        sampling: Json,
        guided: GuidedDecodingParams | None,
        tokens: list[int] | None = None,
    ) -> Job:
        """With `tokens`, the client has applied the template itself."""
        if body.thinking_token_budget is not None and not self._reasoning_parser:
            raise RequestError("thinking_token_budget needs a server with --reasoning_parser", "thinking_token_budget")
        if turn.thinking_budget is not None and not self._reasoning_parser:
            self.ignore("a thinking budget, without a --reasoning_parser")
        budget = turn.thinking_budget if body.thinking_token_budget is None else body.thinking_token_budget
        calls = turn.calls(self._prompter(body).call_format)
        if calls and sampling.get("detokenize") is False:
            raise RequestError("tools need detokenize to be true", "detokenize")
        if tokens is None:
            ending = text = self.render(turn, body)
        else:
            ending = self.runtime.tokenizer.decode(self.runtime.gate.token_ids(tokens[-TAIL:], "prompt"))
        begun = self._is_thinking(turn, body, ending)
        if turn.continues and not begun and guided and (guided.json is not None or guided.json_object):
            raise RequestError("JSON cannot be enforced on a continued assistant's message; leave one out", PARAM)
        thought = None if begun is None else Thought(begun, budget)
        sampling = {"add_special_tokens": False} | sampling  # the template writes them
        return self.complete([text if tokens is None else tokens], body, sampling, guided, calls, thought)

    def render(self, turn: Turn, body: TemplateBody) -> str:
        prompter = self._prompter(body)
        variables = body.variables(turn.thinking)
        is_large = check_turn(turn, variables)
        if turn.tools and prompter.has_other_call_format:
            self._warn_once(
                f"the chat template does not write tool calls as the tool parser {prompter.call_format} reads them, "
                "so the prompt asks for that format instead; the model may call tools less well than in its own"
            )
        shown = turn if self.options.allow_control_tokens else turn.escaped(prompter.control_tokens)
        with stoppable() if is_large else contextlib.nullcontext():
            prompt = prompter.render(shown, variables)
        if variables.get("thinking") is False and not turn.continues and self._would_think(turn, body, prompt):
            begin = "" if prompt.rstrip().endswith(THOUGHT_BEGINS) else THOUGHT_BEGINS + "\n"
            return f"{prompt}{begin}\n{THOUGHT_ENDS}{AFTER_THOUGHT}"  # the template has no switch
        return prompt

    def _would_think(self, turn: Turn, body: TemplateBody, prompt: str) -> bool:
        """A model whose template knows no thoughts has none, even if its vocabulary has the markers."""
        begun = self._is_thinking(turn, body, prompt)
        return begun is not None and (begun or THOUGHT_ENDS in self._prompter(body).source)

    def _is_thinking(self, turn: Turn, body: TemplateBody, prompt: str) -> bool | None:
        """False if the model may still begin, and None if it is too late for that."""
        if not self._reasoning_parser or prompt.rstrip().endswith(THOUGHT_ENDS):
            return None
        if turn.continues:
            said = turn.messages[-1].text
            return True if said.rfind(THOUGHT_BEGINS) > said.rfind(THOUGHT_ENDS) else None
        if prompt.rstrip().endswith(THOUGHT_BEGINS):
            return True
        # DeepSeek's templates write their marker after a user's turn, but none after a tool's result.
        usual = self._prompter(body).after_a_user(body.variables(turn.thinking)).rstrip()
        if usual.endswith(THOUGHT_ENDS):
            return None
        return self._reasoning_parser == "deepseek-r1" and not usual.endswith(THOUGHT_BEGINS)

    @cached_property
    def _reasoning_parser(self) -> str | None:
        if self.options.reasoning_parser != "auto":
            return self.options.reasoning_parser
        tokenizer = self.runtime.tokenizer
        thinks = THOUGHT_ENDS in (tokenizer.chat_template or "") or len(tokenizer.encode(THOUGHT_ENDS, False)) == 1
        return "qwen3" if thinks else None

    def _prompter(self, body: TemplateBody) -> Prompter:
        if body.chat_template is None:
            return self._own_prompter
        if not self.options.allow_request_chat_template:
            raise RequestError("chat_template needs a server with --allow_request_chat_template", "chat_template")
        return Prompter(self.runtime.tokenizer, self.options.tool_parser, body.chat_template)

    @cached_property
    def _own_prompter(self) -> Prompter:
        return Prompter(self.runtime.tokenizer, self.options.tool_parser)
