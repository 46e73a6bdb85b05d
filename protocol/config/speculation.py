"""The options of speculative decoding, and of batch buckets."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from ..errors import ConfigError
from .options import Count, doc

MAX_DRAFTS = 15  # with the token before them, one tile of attention
Token = Annotated[int, Meta(ge=0)]

RELAXED = "relaxed_topk", "relaxed_delta", "begin_thinking_phase_token", "end_thinking_phase_token"
# The options that only some drafters use.
DRAFTERS_OF_OPTION = {
    "speculative_model": ("Eagle3", "DraftTarget"),
    "eagle3_layers_to_capture": ("Eagle3",),
    "max_matching_ngram_size": ("NGram",),
}


class SpeculativeConfig(Struct, kw_only=True):
    """Which method drafts tokens, and how many it drafts."""

    decoding_type: Annotated[
        Literal["MTP", "Eagle3", "NGram", "DraftTarget"] | None,
        doc("The method that drafts tokens for speculative decoding. If unset, speculative decoding is off."),
    ] = None
    max_draft_len: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_DRAFTS)] | None,
        doc(
            "The maximum number of draft tokens that one step checks for a sequence. If unset, it is 8 for "
            "`NGram` and 3 for the other methods."
        ),
    ] = None
    max_concurrency: Annotated[
        Count | None, doc("Turns drafting off while the batch has more sequences than this.")
    ] = None
    speculative_model: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        doc(
            "The hub name or folder of the draft model, for `Eagle3` and `DraftTarget`, or for the latter a GGUF file."
        ),
    ] = None
    eagle3_layers_to_capture: Annotated[
        Annotated[list[int], Meta(min_length=1)] | None,
        doc(
            "The layers whose outputs `Eagle3` reads, counted from 0. If unset, the drafter's config names them, "
            "or else they are 1, L/2 - 1 and L - 4 of a model with L layers."
        ),
    ] = None
    max_matching_ngram_size: Annotated[
        Count, doc("The longest run of tokens that `NGram` tries to match earlier in the sequence.")
    ] = 8
    use_relaxed_acceptance_for_thinking: Annotated[
        bool,
        doc(
            "While the model is reasoning, also accepts draft tokens that are close to the best one. This changes "
            "the output."
        ),
    ] = False
    relaxed_topk: Annotated[
        Count, doc("Relaxed acceptance takes a draft token only if it is among this many of the most likely tokens.")
    ] = 1
    relaxed_delta: Annotated[
        float,
        Meta(ge=0),
        doc(
            "Relaxed acceptance takes a draft token only if its probability is at most this far below that of the "
            "most likely token."
        ),
    ] = 0.0
    begin_thinking_phase_token: Annotated[
        Token | None,
        doc(
            "The id of the token that begins reasoning, for relaxed acceptance. If unset, it is the chat format's, "
            "such as `<think>`."
        ),
    ] = None
    end_thinking_phase_token: Annotated[
        Token | None,
        doc(
            "The id of the token that ends reasoning, for relaxed acceptance. If unset, it is the chat format's, "
            "such as `</think>`."
        ),
    ] = None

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
            if kind not in DRAFTERS_OF_OPTION.get(name, [kind]):
                raise ConfigError(f"speculative_config.{name} has no use with {kind} as the decoding_type; remove it")
            if name in RELAXED and not self.use_relaxed_acceptance_for_thinking:
                raise ConfigError(f"speculative_config.{name} needs use_relaxed_acceptance_for_thinking; set that too")
        if kind in DRAFTERS_OF_OPTION["speculative_model"] and not self.speculative_model:
            raise ConfigError(f"{kind} needs speculative_config.speculative_model; name a folder or a hub model")


class CudaGraphOptions(Struct, kw_only=True):
    """The sizes of batch whose steps stay recorded, on any device."""

    enabled: Annotated[
        bool,
        doc(
            "Keeps a recorded step (on a GPU, a CUDA graph) for each batch size in `batch_sizes`. "
            "`cuda_graph_config: null` has the same effect as false."
        ),
    ] = True
    batch_sizes: Annotated[
        list[Count] | None,
        doc(
            "The batch sizes whose recorded steps are kept. If unset, they are 1, 2, 4, the multiples of 8 up to "
            "128, and then powers of two, up to `cuda_graph_config.max_batch_size`."
        ),
    ] = None
    max_batch_size: Annotated[
        int, Meta(ge=0), doc("The largest batch size whose recorded step is kept, if `batch_sizes` is unset.")
    ] = 128
    enable_padding: Annotated[
        bool | None,
        doc(
            "Pads a decode batch up to the next size in `batch_sizes`. If unset, padding is on for a GPU and off "
            "for a CPU."
        ),
    ] = None

    def buckets(self, slots: int) -> list[int]:
        """In order. A size beyond the engine's `max_batch_size` stands for that."""
        largest = self.max_batch_size or 128  # TensorRT-LLM writes 0 for unset
        usual = [size for size in (1, 2, 4, *range(8, 128, 8), *(2**n for n in range(7, 15))) if size < largest]
        return sorted({min(size, slots) for size in self.batch_sizes or [*usual, largest]}) if self.enabled else []
