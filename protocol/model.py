"""A checkpoint as the engine understands it, whichever way its `config.json` was spelled."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Dtype = Literal["bfloat16", "float16", "float32"]
Positive = Annotated[float, Meta(gt=0)]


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
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


AnyRope = Rope | LinearRope | Llama3Rope | YarnRope


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str
    weight_files: tuple[str, ...] = ()
    dtype: Dtype  # of the weights and the KV cache in memory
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

    @property
    def layers(self) -> int:
        return len(self.windows)
