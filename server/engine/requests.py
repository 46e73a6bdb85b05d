"""Checks and tokenises every request. What comes out is immutable, and safe to put into a batch."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

from msgspec import structs

from ...actors.images.decoder import ImageDecoder
from ...protocol.adapters import Adapter
from ...protocol.constraints import Grammar, ReplySpec
from ...protocol.errors import RequestError
from ...protocol.messages import Generate, Prompt, Submit
from ...protocol.model_info import ModelInfo
from ...protocol.sampling import Sampling
from .adapters import Adapters
from .beams import as_search
from .branch_points import BranchPointFinder
from .cancellation import check_cancelled
from .guided import read_grammar
from .images import Images
from .limits import Limits
from .logits import LogitsOptions
from .params import UNSUPPORTED, RequestOptions, SamplingParams, respell_params
from .prompt_reader import PromptInput, PromptReader, TokenizedPrompt
from .sampling import as_sampling, as_text_options, check_params, with_defaults
from .tickets import PARAM as HAND_OVER
from .tickets import DisaggregatedParams, TicketSigner
from .token_ids import TokenIdChecker
from .token_rules import TokenRules
from .tokenizer import Tokenizer
from .validation import check_struct, refuse_fields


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


class InputProcessor:
    def __init__(
        self,
        model: ModelInfo,
        limits: Limits,
        tokenizer: Tokenizer,
        *,
        adapters: Adapters,
        image_decoder: ImageDecoder | None,
        seed: int | None,
        ticket_signer: TicketSigner | None = None,
    ) -> None:
        """`seed` starts the series of seeds for the requests that have none."""
        self.model = model
        self.limits = limits
        self.tokenizer = tokenizer
        self.adapters = adapters
        self.image_decoder = image_decoder
        self.images = Images(model, tokenizer, image_decoder)
        self.token_ids = TokenIdChecker(model.vocab_size)
        self.end_tokens = _end_tokens_of(model, tokenizer)
        self._ticket_signer = ticket_signer
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self._prompts = PromptReader(model, limits, tokenizer, self.token_ids, self.images)
        self._token_rules = TokenRules(tokenizer, model.vocab_size, self.token_ids)
        self._branch_points = BranchPointFinder(model, tokenizer, self.end_tokens)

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
        params = self._checked(params or SamplingParams())
        logits = LogitsOptions(params, self.model.vocab_size)
        options = check_struct(request_options)
        named = set(self.token_ids(params.stop_token_ids or (), "stop_token_ids"))
        ends = frozenset(self._end_tokens(params, turn_end) - named)
        sampling = as_sampling(params, sorted(named | ends), self._token_rules)
        text = as_text_options(params, reply)
        grammar = self._grammar(params, reply)
        adapter = self.adapters.choose(options.lora_request)
        requests = []
        for given in prompts:
            check_cancelled()
            tokenized = self._prompts.read(given, params, options.cache_salt or "")
            prompt = self._prompt(tokenized, adapter)
            task = self._task(prompt, params, sampling)
            first = Submit(0, prompt, task, text, options.priority, options.timeout, grammar)
            submits = logits.apply(self._choices(first, params))
            request = Request(tokenized.text, submits, ends, unasked=logits.unasked)
            requests.append(self._hand_over(request, options.disaggregated_params, is_seeded=params.seed is not None))
        return requests

    def _checked(self, given: SamplingParams) -> SamplingParams:
        if not isinstance(given, SamplingParams):
            raise RequestError(f"sampling_params is a {type(given).__name__}, not a SamplingParams", "sampling_params")
        params = with_defaults(respell_params(given), self.model.sampling_defaults)
        refuse_fields(params, UNSUPPORTED, "is not supported")
        params = check_struct(structs.replace(params, embedding_bias=None))  # too large to check number by number
        params.embedding_bias = given.embedding_bias
        check_params(params, self.limits)
        return params

    def _grammar(self, params: SamplingParams, reply: ReplySpec | None) -> Grammar | None:
        grammar = read_grammar(params.guided_decoding) if params.guided_decoding else None
        if not grammar and not (reply and reply.needs_grammar):
            return None
        if not self.end_tokens:
            raise RequestError("guided decoding needs an end token, and this model has none", "guided_decoding")
        return structs.replace(grammar or Grammar("text", ""), reply=reply)

    def _prompt(self, given: TokenizedPrompt, adapter: Adapter | None) -> Prompt:
        empty = Prompt.empty(given.cache_salt, adapter)
        branch_points = self._branch_points.find(given.tokens, given.images)
        return structs.replace(empty, tokens=given.tokens, branch_points=branch_points, images=given.images)

    def _task(self, prompt: Prompt, params: SamplingParams, sampling: Sampling) -> Generate:
        max_tokens = min(params.max_tokens or self.max_seq_len, self.max_seq_len - len(prompt))
        min_tokens = min(params.min_tokens or 0, max_tokens)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
        return Generate(max_tokens, structs.replace(sampling, seed=seed, min_tokens=min_tokens))

    def _choices(self, first: Submit, params: SamplingParams) -> tuple[Submit, ...]:
        if params.use_beam_search:
            first = as_search(first, params, self.model.vocab_size)
        # The choices share a prompt, so only the first scores it.
        others = (first.with_sampling(choice=choice, prompt_logprobs=None) for choice in range(1, params.n))
        return first, *others

    def _hand_over(self, request: Request, given: DisaggregatedParams | None, is_seeded: bool) -> Request:
        if not given or given.request_type in (None, "context_and_generation"):
            return request
        if not self._ticket_signer:
            raise RequestError(
                f"{given.request_type} needs an engine with cache_transceiver_config; a router hands over by itself",
                HAND_OVER,
            )
        if given.request_type == "generation_only":
            return replace(request, submits=self._ticket_signer.redeem(request.submits, given.opaque_state, is_seeded))
        submits, ticket = self._ticket_signer.issue(request.submits)
        return replace(request, submits=submits, ticket=ticket)

    def _end_tokens(self, params: SamplingParams, turn_end: int | None) -> set[int]:
        if params.ignore_eos:
            return set()
        if params.end_id is not None:
            return set(self.token_ids([params.end_id], "end_id"))
        if turn_end is not None and turn_end < self.model.vocab_size:
            return {*self.end_tokens, turn_end}
        return set(self.end_tokens)


def _end_tokens_of(model: ModelInfo, tokenizer: Tokenizer) -> tuple[int, ...]:
    tokens = set(model.end_tokens)
    if tokenizer.end_token is not None and tokenizer.end_token < model.vocab_size:
        tokens.add(tokenizer.end_token)
    return tuple(sorted(tokens))
