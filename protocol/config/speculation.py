"""The options of speculative decoding, and of batch buckets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from ..errors import ConfigError
from .options import Count, doc

MOST_DRAFTS = 15  # with the token before them, one tile of attention
Token = Annotated[int, Meta(ge=0)]

RELAXED = "relaxed_topk", "relaxed_delta", "begin_thinking_phase_token", "end_thinking_phase_token"
OWN_OPTIONS = {
    "speculative_model": ("Eagle3", "DraftTarget"),
    "eagle3_layers_to_capture": ("Eagle3",),
    "max_matching_ngram_size": ("NGram",),
}


class SpeculativeConfig(Struct, kw_only=True):
    """Who drafts tokens, and how many."""

    decoding_type: Annotated[
        Literal["MTP", "Eagle3", "NGram", "DraftTarget"] | None, doc("The drafter. Unset: none.")
    ] = None
    max_draft_len: Annotated[
        Annotated[int, Meta(ge=1, le=MOST_DRAFTS)] | None,
        doc("The most drafts that a step checks for one sequence. Unset: 8 for `NGram`, else 3."),
    ] = None
    max_concurrency: Annotated[Count | None, doc("Larger batches get no drafts.")] = None
    speculative_model: Annotated[
        Annotated[str, Meta(min_length=1)] | None, doc("The hub name or folder of `Eagle3` or `DraftTarget`.")
    ] = None
    eagle3_layers_to_capture: Annotated[
        Annotated[list[int], Meta(min_length=1)] | None,
        doc("The layers, from 0, whose outputs `Eagle3` reads. Unset: 1, L/2 - 1 and L - 4 of L."),
    ] = None
    max_matching_ngram_size: Annotated[Count, doc("The longest run of tokens that `NGram` looks for.")] = 8
    use_relaxed_acceptance_for_thinking: Annotated[
        bool, doc("While thinking, also accept drafts that are close. This changes the output.")
    ] = False
    relaxed_topk: Annotated[Count, doc("A close draft is among this many of the best tokens.")] = 1
    relaxed_delta: Annotated[float, Meta(ge=0), doc("And its probability is within this of the best's.")] = 0.0
    begin_thinking_phase_token: Annotated[Token | None, doc("Unset: the tokenizer's `<think>`.")] = None
    end_thinking_phase_token: Annotated[Token | None, doc("Unset: the tokenizer's `</think>`.")] = None

    @property
    def most_drafts(self) -> int:
        if not self.decoding_type:
            return 0
        return self.max_draft_len or (8 if self.decoding_type == "NGram" else 3)

    def check(self) -> None:
        """Refuse what is missing, and what would have no effect."""
        kind = self.decoding_type
        for name in (field.name for field in structs.fields(self) if getattr(self, field.name) != field.default):
            if not kind:
                raise ConfigError(f"speculative_config.{name} needs a decoding_type: MTP, Eagle3, NGram or DraftTarget")
            if kind not in OWN_OPTIONS.get(name, [kind]):
                raise ConfigError(f"speculative_config.{name} has no use with {kind}; remove it")
            if name in RELAXED and not self.use_relaxed_acceptance_for_thinking:
                raise ConfigError(f"speculative_config.{name} needs use_relaxed_acceptance_for_thinking; set that too")
        if kind in OWN_OPTIONS["speculative_model"] and not self.speculative_model:
            raise ConfigError(f"{kind} needs speculative_config.speculative_model; name a folder or a hub model")


class CudaGraphConfig(Struct, kw_only=True):
    """The sizes of batch whose steps stay recorded, on any device."""

    enabled: Annotated[bool, doc("`cuda_graph_config: null` turns this off too.")] = True
    batch_sizes: Annotated[
        list[Count] | None, doc("The buckets. Unset: 1, 2, 4, every 8 up to 128, then powers of two.")
    ] = None
    max_batch_size: Annotated[int, Meta(ge=0), doc("The largest bucket, if `batch_sizes` is unset.")] = 128
    enable_padding: Annotated[bool | None, doc("Pad a batch up to the next bucket. Unset: only on a GPU.")] = None

    def buckets(self, seats: int) -> list[int]:
        """In order. A size beyond the engine's `max_batch_size` stands for that."""
        largest = self.max_batch_size or 128  # TensorRT-LLM writes 0 for unset
        usual = [size for size in (1, 2, 4, *range(8, 128, 8), *(2**n for n in range(7, 15))) if size < largest]
        return sorted({min(size, seats) for size in self.batch_sizes or [*usual, largest]}) if self.enabled else []
