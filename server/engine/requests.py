"""Checks and tokenises every request. What comes out is immutable, and safe to put into a batch."""

import operator
import random
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from ...actors.images.decoder import ImageDecoder
from ...protocol.config.engine import EngineConfig
from ...protocol.constraints import Grammar, ReplySpec
from ...protocol.errors import PromptTooLongError, RequestError, shorten
from ...protocol.layout import KvLayout
from ...protocol.messages import Generate, ImageSpan, Prompt, Submit, TextOptions
from ...protocol.model_info import ModelInfo
from ...protocol.sampling import MAX_STOP_TOKENS, Sampling
from .adapters import Adapters, LoRARequest
from .beams import as_search, check_beams
from .branch_points import BranchPointFinder
from .cancellation import check_cancelled
from .control_tokens import MARK
from .guided import GuidedDecodingParams, read_grammar
from .image_inputs import image_files
from .images import Images
from .logits import LogitsOptions
from .params import UNSUPPORTED, RequestOptions, SamplingParams, respell_params
from .tickets import PARAM as HAND_OVER
from .tickets import DisaggregatedParams, TicketSigner
from .token_rules import TokenRules
from .tokenizer import Tokenizer

IDS_AT_ONCE = 2**16  # checked in one call, during which no other thread runs
GREEDY_BELOW = 1e-5  # a temperature
MAX_CHARACTERS_PER_TOKEN = 128  # a text beyond this is refused without being tokenised

PromptInput = str | Sequence[int] | Mapping[str, Any]
Checked = TypeVar("Checked", bound=Struct)


@dataclass(frozen=True)
class Request:
    text: str | None
    submits: tuple[Submit, ...]  # one for each choice
    end_tokens: frozenset[int]  # the stop tokens that the caller did not name
    ticket: DisaggregatedParams | None = None  # for the caller, if it hands the request over itself
    unasked: frozenset[str] = frozenset()  # the kinds of logprobs that are computed only to carry logits

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.submits[0].prompt.tokens


def convert(fields: Mapping[str, Any], kind: type[Checked]) -> Checked:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = shorten(str(error)).partition(" - at ")
        where = "".join(re.findall(r"`\$\.([^`]*)`", path))
        name = re.match(r"\w*", where or "".join(re.findall(r"field `([^`]*)`", problem)))
        raise RequestError(f"{where}: {problem}" if where else problem, name[0] or None if name else None) from None


def check_struct(given: Checked) -> Checked:
    """A struct does not check what Python code puts into it."""

    def plain(value: Any) -> Any:
        if isinstance(value, GuidedDecodingParams | DisaggregatedParams | LoRARequest):  # a schema is left as it is
            return structs.asdict(value)
        if isinstance(value, Mapping):
            return {plain(key): plain(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple | set):
            return [plain(inner) for inner in value]
        return value.tolist() if hasattr(value, "tolist") else value  # numpy and torch

    return convert(plain(structs.asdict(given)), type(given))


def seed_source(seed: int | None) -> random.Random:
    """From the engine's option `seed`, for the requests that have none."""
    return random.SystemRandom() if seed is None else random.Random(seed)


def refuse_fields(params: SamplingParams, remedies: Mapping[str, str], why: str) -> None:
    for name, remedy in remedies.items():
        if (value := getattr(params, name)) is not None and value is not False:
            raise RequestError(f"{name} {why}; {remedy}", name)


@dataclass(frozen=True)
class Limits:
    max_seq_len: int
    max_prompt: int  # without chunking, what one step computes
    capacity: int  # in open sequences
    max_logprobs: int
    max_beam_width: int
    set_by_cache: bool = False  # `max_seq_len` is all that the cache holds

    @classmethod
    def of_engine(cls, config: EngineConfig, layout: KvLayout) -> "Limits":
        max_prompt = layout.max_seq_len if config.enable_chunked_prefill else layout.tokens_per_step
        return cls(
            layout.max_seq_len,
            max_prompt,
            config.max_open_sequences,
            config.max_logprobs,
            config.max_beam_width,
            not config.max_seq_len,
        )


@dataclass(frozen=True)
class InputProcessor:
    model: ModelInfo
    limits: Limits
    tokenizer: Tokenizer
    ticket_signer: TicketSigner | None = None
    adapters: Adapters = field(default_factory=Adapters)
    image_decoder: ImageDecoder | None = None

    @cached_property
    def images(self) -> Images:
        return Images(self.model, self.tokenizer, self.image_decoder)

    seeds: random.Random = field(default_factory=random.SystemRandom, kw_only=True)  # for requests without a seed

    @property
    def max_seq_len(self) -> int:
        return self.limits.max_seq_len

    @property
    def purpose(self) -> str:
        """What the model is for, as the start of an error message."""
        pooling = self.model.pooling
        if not pooling:
            return f"this is {self.model.purpose}"
        uses = "classify" if len(pooling.labels) > 1 else "rerank, score and classify"
        return f"this is {self.model.purpose}, for {uses if pooling.labels else 'embeddings, rerank and score'}"

    def check_generates(self) -> None:
        if self.model.pooling:
            raise RequestError(f"{self.purpose}; it cannot generate text", "model")

    def admit(
        self,
        prompt: PromptInput,
        params: SamplingParams | None,
        request_options: RequestOptions,
        turn_end: int | None = None,
    ) -> Request:
        return self.admit_all([prompt], params, request_options, turn_end=turn_end)[0]

    def admit_all(
        self,
        prompts: Iterable[PromptInput],
        params: SamplingParams | None,
        request_options: RequestOptions,
        reply: ReplySpec | None = None,
        turn_end: int | None = None,
    ) -> list[Request]:
        """A request for each prompt. What they share is checked once. `turn_end` is one more end token, for a chat."""
        self.check_generates()
        if not isinstance(params := params or SamplingParams(), SamplingParams):
            raise RequestError(f"sampling_params is a {type(params).__name__}, not a SamplingParams", "sampling_params")
        params = self._with_defaults(respell_params(params))
        refuse_fields(params, UNSUPPORTED, "is not supported")
        embedding_bias = params.embedding_bias  # too large to be checked number by number
        params = check_struct(structs.replace(params, embedding_bias=None))
        logits = LogitsOptions(params, embedding_bias, self.model.vocab_size)
        request_options = check_struct(request_options)
        check_beams(params, self.limits.max_beam_width)
        if params.n > self.limits.capacity:
            raise RequestError(f"n is {params.n}, but the queue holds {self.limits.capacity} sequences", "n")
        for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
            if count and count > self.limits.max_logprobs:
                raise RequestError(
                    f"{name} asks for {count} tokens, but max_logprobs is {self.limits.max_logprobs}; "
                    "ask for fewer, or raise that option",
                    name,
                )
        if params.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be at least 1, or -1", "truncate_prompt_tokens")
        if params.truncate_prompt_tokens == -1:
            params.truncate_prompt_tokens = self.max_seq_len - min(params.max_tokens or 1, self.max_seq_len // 2)
        if params.max_tokens and (params.min_tokens or 0) > params.max_tokens:
            raise RequestError(
                f"min_tokens ({params.min_tokens}) exceeds max_tokens ({params.max_tokens})", "min_tokens"
            )

        named = set(self.token_ids(params.stop_token_ids or (), "stop_token_ids"))
        ends = self._end_tokens(params, turn_end) - named
        sampling = self._sampling(params, sorted(named | ends))
        stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
        if stops and not params.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        text = TextOptions(
            tuple(filter(None, stops)),
            params.include_stop_str_in_output,
            params.skip_special_tokens,
            params.detokenize,
            reply,
        )
        grammar = read_grammar(params.guided_decoding) if params.guided_decoding else None
        if grammar or (reply and reply.needs_grammar):
            grammar = structs.replace(grammar or Grammar("text", ""), reply=reply)
        if grammar and not self.end_tokens:
            raise RequestError("guided decoding needs an end token, and this model has none", "guided_decoding")
        empty = Prompt.empty(request_options.cache_salt or "", self.adapters.choose(request_options.lora_request))
        shared = Submit(
            0, empty, Generate(0, sampling), text, request_options.priority, request_options.timeout, grammar
        )
        requests = (self._request(prompt, params, shared, frozenset(ends)) for prompt in prompts)
        requests = (replace(each, submits=logits.apply(each.submits), unasked=logits.unasked) for each in requests)
        is_seeded = params.seed is not None
        return [self._hand_over(request, request_options.disaggregated_params, is_seeded) for request in requests]

    def _with_defaults(self, params: SamplingParams) -> SamplingParams:
        if params.use_beam_search:  # which samples nothing
            return params
        defaults = self.model.sampling_defaults.as_params()
        return structs.replace(params, **{name: defaults[name] for name in defaults if getattr(params, name) is None})

    def _request(
        self, prompt: PromptInput, params: SamplingParams, shared: Submit, end_tokens: frozenset[int]
    ) -> Request:
        check_cancelled()
        files = []
        if isinstance(prompt, Mapping):
            files = image_files(prompt, self.images)
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        tokens, is_whole = self._tokenize(prompt, params)
        tokens, images = self._with_images(tokens, files, params) if files else (tokens, ())
        max_tokens = min(params.max_tokens or self.max_seq_len, self.max_seq_len - len(tokens))
        seed = self.seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        sampling = structs.replace(shared.task.sampling, seed=seed, min_tokens=min(params.min_tokens or 0, max_tokens))
        branch_points = self._branch_points.find(tokens, images)
        whole = structs.replace(shared.prompt, tokens=tokens, branch_points=branch_points, images=images)
        first = structs.replace(shared, prompt=whole, task=Generate(max_tokens, sampling))
        if params.use_beam_search:
            first = as_search(first, params, self.model.vocab_size)
        # The choices share a prompt, so only the first scores it.
        others = (first.with_sampling(choice=choice, prompt_logprobs=None) for choice in range(1, params.n))
        submits = first, *others
        return Request(prompt.replace(MARK, "") if isinstance(prompt, str) and is_whole else None, submits, end_tokens)

    def _hand_over(self, request: Request, given: DisaggregatedParams | None, is_seeded: bool) -> Request:
        if not given or given.request_type in (None, "context_and_generation"):
            return request
        if not self.ticket_signer:
            raise RequestError(
                f"{given.request_type} needs an engine with cache_transceiver_config; a router hands over by itself",
                HAND_OVER,
            )
        if given.request_type == "generation_only":
            return replace(request, submits=self.ticket_signer.redeem(request.submits, given.opaque_state, is_seeded))
        submits, ticket = self.ticket_signer.issue(request.submits)
        return replace(request, submits=submits, ticket=ticket)

    def _tokenize(self, prompt: Any, params: SamplingParams) -> tuple[tuple[int, ...], bool]:
        """The tokens, and whether none were cut off."""
        kept = params.truncate_prompt_tokens
        if isinstance(prompt, str):
            if not kept and len(prompt) > MAX_CHARACTERS_PER_TOKEN * self.max_seq_len:
                raise self._too_long(f"{len(prompt)} characters", len(prompt) // MAX_CHARACTERS_PER_TOKEN)
            parts: Iterable[Any] = self.tokenizer.encode_in_parts(prompt, params.add_special_tokens)
        else:
            parts = [prompt]
        count = 0
        last: deque[int] = deque(maxlen=min(kept or self.max_seq_len, self.max_seq_len))
        for part in parts:
            ids = self.token_ids(part, "prompt")
            count += len(ids)
            last.extend(ids[-self.max_seq_len :])
        length = min(count, kept or count)
        if not length:
            raise RequestError("the prompt is empty; give at least one token", "prompt")
        self._check_length(length, f"{length} tokens")
        return tuple(last), length == count

    def _with_images(
        self, tokens: tuple[int, ...], files: list[bytes], params: SamplingParams
    ) -> tuple[tuple[int, ...], tuple[ImageSpan, ...]]:
        if params.truncate_prompt_tokens:
            raise RequestError("a prompt with images cannot be truncated; shorten it", "truncate_prompt_tokens")
        expanded, spans = self.images.expand(tokens, files)
        of_images = len(expanded) - len(tokens) + len(files)
        self._check_length(len(expanded), f"{len(expanded)} tokens, {of_images} of them for images")
        return expanded, spans

    def _check_length(self, length: int, size: str) -> None:
        if length >= self.max_seq_len:
            raise self._too_long(size, length)
        if length > self.limits.max_prompt:
            raise PromptTooLongError(
                f"the prompt has {size}, but max_num_tokens is {self.limits.max_prompt}; "
                "raise that, or turn enable_chunked_prefill on",
                length,
                self.limits.max_prompt,
            )

    @cached_property
    def _branch_points(self) -> BranchPointFinder:
        return BranchPointFinder(self.model, self.tokenizer, self.end_tokens)

    @cached_property
    def _shared_ids(self) -> list[int]:
        """One object for each token id. Without this sharing, prompts would take five times the memory."""
        return list(range(self.model.vocab_size))

    def _too_long(self, size: str, tokens: int) -> RequestError:
        if self.max_seq_len == self.model.max_positions:
            limit = "the model's context"
            remedy = ""
        elif not self.limits.set_by_cache:
            limit = "max_seq_len"
            remedy = " or raise max_seq_len"
        else:
            limit = "the KV cache's capacity"
            remedy = " or enlarge the cache in kv_cache_config"
        message = f"the prompt has {size}, but {limit} is {self.max_seq_len} tokens, the answer included; shorten it"
        return PromptTooLongError(message + remedy, tokens, self.max_seq_len - 1)

    def token_ids(self, given: Any, name: str, hint: str = "") -> list[int]:
        """`hint` ends the message about an id that is not in the vocabulary."""
        tokens: list[int] = []
        try:
            if isinstance(given, bytes):
                raise TypeError
            indices = map(operator.index, given)
            while part := list(islice(indices, IDS_AT_ONCE)):
                if not 0 <= min(part) <= max(part) < self.model.vocab_size:
                    stray = min(part) if min(part) < 0 else max(part)
                    last = self.model.vocab_size - 1
                    raise RequestError(f"{name} holds the token id {stray}, outside 0 to {last}{hint}", name)
                tokens += map(self._shared_ids.__getitem__, part)
        except TypeError:
            raise RequestError(f"{name} must be text or a list of token ids", name) from None
        return tokens

    def _end_tokens(self, params: SamplingParams, turn_end: int | None) -> set[int]:
        if params.ignore_eos:
            return set()
        if params.end_id is not None:
            return set(self.token_ids([params.end_id], "end_id"))
        if turn_end is not None and turn_end < self.model.vocab_size:
            return {*self.end_tokens, turn_end}
        return set(self.end_tokens)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        tokens = set(self.model.end_tokens)
        eos = self.tokenizer.end_token
        if eos is not None and eos < self.model.vocab_size:
            tokens.add(eos)
        return tuple(sorted(tokens))

    def _sampling(self, params: SamplingParams, stop_tokens: list[int]) -> Sampling:
        """Without the seed and `min_tokens`, which each prompt has for itself."""
        if len(stop_tokens) > (most := min(MAX_STOP_TOKENS, self.model.vocab_size - 1)):
            raise RequestError(f"there are {len(stop_tokens)} stop tokens; the limit is {most}", "stop_token_ids")
        unset = params.top_k is None and params.top_p is None and params.min_p is None
        temperature = (0.0 if unset else 1.0) if params.temperature is None else params.temperature
        greedy = temperature < GREEDY_BELOW or params.top_k == 1 or params.top_p == 0
        vocab = self.model.vocab_size
        return Sampling(
            temperature=0.0 if greedy else temperature,
            top_k=params.top_k if params.top_k and 0 < params.top_k < vocab else 0,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
            **TokenRules(self.tokenizer, vocab, self.token_ids).for_sampling(params),
            stop_tokens=tuple(stop_tokens),
            logprobs=params.logprobs and min(params.logprobs, vocab),
            prompt_logprobs=params.prompt_logprobs and min(params.prompt_logprobs, vocab),
        )
