"""The options of speculative decoding, and of batch buckets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .options import doc

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Token = Annotated[int, Meta(ge=0)]


class SpeculativeConfig(Struct, kw_only=True):
    """Who drafts tokens, and how many."""

    decoding_type: Annotated[Literal["MTP", "Eagle3", "NGram", "DraftTarget"] | None, doc("The drafter.")] = None
    max_draft_len: Annotated[Count | None, doc("How many tokens are drafted for a step.")] = None
    max_concurrency: Annotated[Count | None, doc("Larger batches get no drafts.")] = None
    speculative_model: Annotated[str | None, doc("The hub name or folder of `Eagle3` or `DraftTarget`.")] = None
    eagle3_layers_to_capture: Annotated[list[int] | None, doc("The target's layers that `Eagle3` reads.")] = None
    max_matching_ngram_size: Annotated[Count, doc("The longest run of tokens that `NGram` looks for.")] = 2
    use_relaxed_acceptance_for_thinking: Annotated[bool, doc("While thinking, accept drafts that are close.")] = False
    relaxed_topk: Annotated[Count, doc("A close draft is among this many of the best tokens.")] = 1
    relaxed_delta: Annotated[float, Meta(ge=0), doc("And its probability is within this of the best's.")] = 0.0
    begin_thinking_phase_token: Annotated[Token | None, doc("Unset: the tokenizer's `<think>`.")] = None
    end_thinking_phase_token: Annotated[Token | None, doc("Unset: the tokenizer's `</think>`.")] = None


class CudaGraphConfig(Struct, kw_only=True):
    """The sizes of batch for which a step is recorded."""

    enabled: Annotated[bool, doc("`cuda_graph_config: null` turns this off too.")] = True
    batch_sizes: Annotated[list[Count] | None, doc("The buckets.")] = None
    max_batch_size: Annotated[int, Meta(ge=0), doc("The largest bucket, if `batch_sizes` is unset.")] = 128
    enable_padding: Annotated[bool, doc("Pad a batch up to the next bucket.")] = False
