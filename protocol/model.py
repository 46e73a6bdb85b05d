"""A checkpoint as the engine understands it, whichever way its `config.json` was spelled."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

Dtype = Literal["bfloat16", "float16", "float32"]
Positive = Annotated[float, Meta(gt=0)]

FP8_BLOCK = 128  # in an fp8 checkpoint, each square of this many weights a side has a scale
FP4_GROUP = 16  # and in NVFP4, each run of this many in a row
QuantizationScheme = Literal["nvfp4", "fp8_by_block", "fp8_by_row"]


class Rope(Struct, frozen=True, tag_field="rope_type", tag="default", kw_only=True):
    rope_theta: Positive


class LinearRope(Rope, frozen=True, tag="linear", kw_only=True):
    factor: Positive


class Llama3Rope(Rope, frozen=True, tag="llama3", kw_only=True):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive


class YarnRope(Rope, frozen=True, tag="yarn", kw_only=True):
    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None  # stands for the magnitude that the other fields would give
    attn_factor: Positive = 1.0  # multiplies that magnitude
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


AnyRope = Rope | LinearRope | Llama3Rope | YarnRope


class Latent(Struct, frozen=True, kw_only=True):
    """Attention whose keys and values all follow from one entry per position: `kv_rank` values, then a rotary key."""

    query_rank: int  # 0 if the queries are not compressed
    kv_rank: int
    rope_dim: int  # the end of each head's query and key, which alone is rotated
    value_dim: int
    interleaved: bool  # whether RoPE pairs neighbours, not the two halves


class Experts(Struct, frozen=True, kw_only=True):
    count: int
    chosen: int  # by each token
    size: int  # an expert's intermediate size
    shared_size: int = 0  # of a further expert, which takes every token
    dense_layers: tuple[int, ...] = ()  # these keep a plain MLP
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid comes with a bias, which sways only the choice
    groups: int = 1
    kept_groups: int = 1  # a token chooses within so many groups: those whose two best experts add up to most
    normalised: bool = True  # whether the chosen experts' scores are divided by their sum
    scale: float = 1.0


class Quantization(Struct, frozen=True):
    """As a checkpoint declares it. Only made-up weights go by this; real tensors speak for themselves."""

    scheme: QuantizationScheme | None  # None if it goes by module
    excluded: tuple[str, ...] = ()  # regular expressions for the names of modules
    by_module: tuple[tuple[str, QuantizationScheme], ...] = ()  # a module's scheme holds for all that is in it


class Eagle(Struct, frozen=True, kw_only=True):
    """How an EAGLE-3 drafter differs from a Llama layer. The names are those of its config.json."""

    draft_vocab_size: int  # how many tokens it has logits for
    norm_before_fc: bool  # one norm across all the states that it reads from the target
    fc_norm: bool  # a norm on each of them
    norm_before_residual: bool  # attention adds to the state after that has passed its norm
    norm_output: bool  # the next draft starts from the state after the final norm


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str
    foreign: bool = False  # it has no file here, and runs through transformers' code
    weight_files: tuple[str, ...] = ()
    dtype: Dtype  # of the weights and the KV cache in memory
    quantization: Quantization | None = None
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # per layer: how many positions a token sees, itself included; None is all
    ropes: tuple[AnyRope, ...]  # per layer
    max_positions: int
    norm_eps: float
    norm_offset: float = 0.0  # added to the norms' weights
    attention_scale: float
    embedding_scale: float = 1.0
    activation: str = "silu"
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    end_tokens: tuple[int, ...]
    latent: Latent | None = None
    experts: Experts | None = None
    mtp_layers: int = 0  # that config.json claims; they would follow the last layer, but a checkpoint may lack them
    drafter: "ModelSpec | None" = None  # if a model drafts for this one; its layers follow these in the KV pool
    reads_states: bool = False  # it is a drafter that goes on from its target's states, so it has no position 0
    captured_layers: tuple[int, ...] = ()  # those of the target whose outputs it reads, if not the last one's
    eagle: Eagle | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def rope_dim(self) -> int:
        return self.latent.rope_dim if self.latent else self.head_dim

    @property
    def kv_width(self) -> int:
        """How many values the pool holds for one position of one layer."""
        return self.latent.kv_rank + self.latent.rope_dim if self.latent else 2 * self.kv_heads * self.head_dim

    @property
    def cached_layers(self) -> list[tuple["ModelSpec", int | None]]:
        """The model and the window of each layer that the KV pool holds."""
        return [(model, window) for model in filter(None, (self, self.drafter)) for window in model.windows]

    def of_layer(self, index: int) -> "ModelSpec":
        """Without the experts, if that layer has none."""
        return structs.replace(self, experts=None) if self.experts and index in self.experts.dense_layers else self
