"""POST /v1/embeddings as OpenAI has it, /rerank as Cohere and Jina do, and /score and /classify as vLLM does."""

import base64
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from ...protocol.errors import GenerationError, RequestError
from ...protocol.messages import Submit
from ..engine.params import PoolingParams, RequestOptions
from ..engine.pooling import PoolingInput, PoolingJob, PoolingRequests, Vector, pooled_deltas
from ..engine.validation import convert, take_fields
from .base_reply import BaseReply
from .bodies import REQUEST_ID, Json
from .encoding import JsonArray, Pieces, encode_in_pieces
from .fields import LEAVE_OUT, RequestFields
from .service import ApiService

MAX_POOLED_VALUES = 2**23  # in one request: OpenAI's 2,048 inputs, at 4,096 dimensions
MAX_REPEATED_TOKENS = 2**23  # of a query, over all its pairs

Inputs = str | list[str | int | list[int]]
Entries = Callable[[list[Vector]], Iterable[Json]]
AnyBody = TypeVar("AnyBody", bound="PoolingBody")


class PoolingBody(Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields of `PoolingParams` are taken out before."""

    priority: float = 0.5
    timeout: float | None = None
    cache_salt: str | None = None
    request_id: Annotated[str, Meta(pattern=REQUEST_ID.pattern)] | None = None


class ClassifyBody(PoolingBody, kw_only=True):
    input: Inputs


class EmbeddingsBody(ClassifyBody, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"


class ScoreBody(PoolingBody, kw_only=True):
    text_1: str | list[str]
    text_2: str | list[str]


class Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True


LACKING = {
    **dict.fromkeys(("instruction", "input_type", "task"), "use prompt_name, or put the instruction in the text"),
    **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), "use truncate_prompt_tokens"),
    **dict.fromkeys(("messages", "rank_fields", "lora_request", "embed_dtype", "endianness"), LEAVE_OUT),
    "truncation_side": "the tokenizer's side is used",
}


def _fields(name: str, kind: type[PoolingBody]) -> RequestFields:
    return RequestFields(name, (kind, PoolingParams), hints=["model"], harmless={"stream": False}, lacking=LACKING)


EMBEDDINGS_FIELDS = _fields("EmbeddingsRequest", EmbeddingsBody)
CLASSIFY_FIELDS = _fields("ClassifyRequest", ClassifyBody)
SCORE_FIELDS = _fields("ScoreRequest", ScoreBody)
RERANK_FIELDS = _fields("RerankRequest", RerankBody)


class PoolingReply(BaseReply):
    def __init__(
        self, service: ApiService, job: PoolingJob, body: PoolingBody, id_prefix: str, field: str, entries: Entries
    ) -> None:
        """`entries` makes the list that the body has in `field`."""
        id = id_prefix + (body.request_id or uuid.uuid4().hex)
        super().__init__(service, id, body.request_id, sum(len(submit.prompt) for submit in job.submits))
        self._job = job
        self._field = field
        self._entries = entries
        self._pooled = [b""] * len(job.submits)

    def submits(self) -> Iterable[Submit]:
        return self._job.submits

    def endings(self) -> list[str]:
        unfinished = "error" if self.error else "cancelled"
        return ["stop" if pooled else unfinished for pooled in self._pooled]

    async def whole(self) -> Pieces:
        assert self._stream
        try:
            async for index, delta in pooled_deltas(self._stream):
                self._pooled[index] = delta.pooled
                self.usage.cached += delta.cached_tokens
        except GenerationError as error:
            self.error = error
            raise
        results = []
        for index in range(self._job.size):
            results.append(self._job.result(self._pooled, index))
            await self.let_others_run()
        entries = JsonArray()
        for entry in self._entries(results):
            entries.extend([entry])
            await self.let_others_run()
        usage = {"prompt_tokens": self.usage.prompt, "total_tokens": self.usage.prompt}
        head = {"id": self.id, "object": "list", "created": int(time.time()), "model": self.service.name}
        return encode_in_pieces(head | {self._field: entries, "usage": usage})


def read_embeddings(service: ApiService, data: bytes) -> PoolingReply:
    requests, body = _read(service, service.read(data, EMBEDDINGS_FIELDS), EmbeddingsBody)
    job = requests.embed(_inputs(service, body.input), "input")

    def entries(vectors: list[Vector]) -> Iterator[Json]:
        for index, vector in enumerate(vectors):
            is_text = body.encoding_format == "base64"
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else vector.tolist()
            yield {"index": index, "object": "embedding", "embedding": embedding}

    return PoolingReply(service, job, body, "embd-", "data", entries)


def read_classify(service: ApiService, data: bytes) -> PoolingReply:
    requests, body = _read(service, service.read(data, CLASSIFY_FIELDS), ClassifyBody)
    job = requests.classify(_inputs(service, body.input), "input")

    def entries(results: list[Vector]) -> Iterator[Json]:
        for index, probs in enumerate(results):
            yield {"index": index, "label": job.label_of(probs), "probs": probs.tolist(), "num_classes": len(probs)}

    return PoolingReply(service, job, body, "classify-", "data", entries)


def read_score(service: ApiService, data: bytes) -> PoolingReply:
    requests, body = _read(service, service.read(data, SCORE_FIELDS), ScoreBody)
    firsts = [body.text_1] if isinstance(body.text_1, str) else body.text_1
    seconds = [body.text_2] if isinstance(body.text_2, str) else body.text_2
    _check_count(service, len(firsts), "text_1")
    _check_count(service, len(seconds), "text_2", first_texts=len(firsts))
    _check_repeats(service, firsts, len(seconds), "text_1")

    def entries(scores: list[Vector]) -> Iterator[Json]:
        for index, score in enumerate(scores):
            yield {"index": index, "object": "score", "score": score.item()}

    return PoolingReply(service, requests.score(firsts, seconds, "text_1", "text_2"), body, "score-", "data", entries)


def read_rerank(service: ApiService, data: bytes) -> PoolingReply:
    requests, body = _read(service, service.read(data, RERANK_FIELDS), RerankBody)
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    _check_count(service, len(texts), "documents", first_texts=1)
    _check_repeats(service, [body.query], len(texts), "query")

    def entries(scores: list[Vector]) -> Iterator[Json]:
        """Best first; of equals, the earlier."""
        for index in sorted(range(len(scores)), key=lambda index: -scores[index].item())[: body.top_n or None]:
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            yield {"index": index, "relevance_score": scores[index].item(), **document}

    job = requests.score([body.query], texts, "query", "documents")
    return PoolingReply(service, job, body, "rerank-", "results", entries)


def _read(service: ApiService, fields: Json, kind: type[AnyBody]) -> tuple[PoolingRequests, AnyBody]:
    params = take_fields(fields, PoolingParams)
    body = convert(fields, kind)
    options = RequestOptions(body.priority, body.timeout, body.cache_salt)
    return PoolingRequests(service.runtime.input_processor, params, options), body


def _inputs(service: ApiService, given: Inputs) -> Sequence[PoolingInput]:
    if isinstance(given, str):
        return [given]
    ids = [item for item in given if isinstance(item, int)]
    if ids and len(ids) < len(given):
        raise RequestError("input mixes token ids with texts; give one list of ids, or a list of inputs", "input")
    inputs = [ids] if ids else [item for item in given if not isinstance(item, int)]
    _check_count(service, len(inputs), "input")
    return inputs


def _check_count(service: ApiService, count: int, name: str, first_texts: int = 0) -> None:
    """Before any is tokenised. An embedding model needs a sequence for each of the `first_texts` of pairs, too."""
    processor = service.runtime.input_processor
    pooling = processor.model.pooling
    assert pooling
    if not count:
        raise RequestError(f"{name} is empty; give at least one text", name)
    limit = min(processor.limits.capacity, MAX_POOLED_VALUES // pooling.dimensions)
    sequences = count if pooling.labels else count + first_texts
    if sequences > limit:
        raise RequestError(f"there are {sequences} inputs, and the limit is {limit}; send several requests", name)


def _check_repeats(service: ApiService, firsts: list[str], pairs: int, name: str) -> None:
    """A classifier reads a single first text with each second one, so a small body could fill the memory."""
    processor = service.runtime.input_processor
    pooling = processor.model.pooling
    assert pooling
    if not pooling.labels or len(firsts) > 1:
        return
    most_tokens = min(len(firsts[0].encode()), processor.max_seq_len)  # a token is at least a byte
    if pairs * most_tokens > MAX_REPEATED_TOKENS:
        raise RequestError(f"{name} is too long to be read {pairs} times; shorten it, or send several requests", name)
