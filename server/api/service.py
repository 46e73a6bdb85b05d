"""What the APIs share: an engine under a name, and the one way from a prompt or a turn to its requests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...protocol.config.server import ChatConfig
from ...protocol.constraints import ReplySpec
from ...protocol.errors import RequestError
from ..engine.guided import GuidedDecodingParams
from ..engine.metrics import Metrics
from ..engine.params import SamplingParams
from ..engine.prompt_reader import PromptInput
from ..engine.requests import Request
from ..engine.runtime import Runtime
from ..engine.validation import convert
from .adapters import ModelNames
from .bodies import Body, Json, TemplateBody, naming
from .chat.renderer import IMAGES_IN_PROMPT, ChatRenderer
from .chat.turns import Turn
from .fields import RequestFields, ignored_fields
from .notices import Notices
from .response_store import ResponseStore

BEAM_DEFAULTS = {"length_penalty": 1.0, "early_stopping": False}  # as in TensorRT-LLM, where Python has others


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    streamed: bool
    may_call: bool = False  # the model may call tools
    generates: bool = True  # else the one token that each sequence must make is thrown away
    model: str = ""  # the name that the reply carries, if that may not be the served model's
    request_id: str | None = None  # as the body has it


class ApiService:
    def __init__(
        self, runtime: Runtime, options: ChatConfig, vllm_metrics: bool = False, response_store_size: int = 0
    ) -> None:
        self.runtime = runtime
        self.responses = ResponseStore(response_store_size)
        self.errors = Counter[int]()  # requests that were refused or failed, by their status
        self._vllm_metrics = vllm_metrics
        self._given = options
        self.notices = Notices()
        self.chat = ChatRenderer(runtime, options, self.notices)

    @cached_property
    def name(self) -> str:
        """Once the runtime is open: a router learns of the model from its servers."""
        return self.runtime.chat_options(self._given).served_model_name or ""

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
        summary = {} if self.runtime.input_processor.model.pooling else self.chat.describe()
        if adapters := len(self.model_names.all()) - 1:
            summary["adapters"] = adapters
        return summary

    def read(self, data: bytes, known: RequestFields) -> Json:
        """Returns a body's fields, and reports those that are ignored because they are unknown."""
        fields, unknown = known.read(data)
        ignored_fields.get([])[:] = unknown  # a body is read again if its request has to wait
        self.notices.unknown_fields(unknown)
        return fields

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
        if sampling.get("detokenize") is False and turn.calls():
            raise RequestError("tools need detokenize to be true", "detokenize")
        prepared = self.chat.prepare(turn, body, guided, tokens)
        sampling = {"add_special_tokens": False} | sampling  # the template writes them
        with naming(IMAGES_IN_PROMPT):
            return self.complete([prepared.prompt], body, sampling, guided, prepared.reply, prepared.turn_end)
