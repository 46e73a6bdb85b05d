"""What is checked: the shapes and formats of one model, or default ones that have something of every family."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...protocol.config.engine import EngineConfig
from ...protocol.model import Experts, ModelSpec
from ...protocol.parallel import Shard
from ..weights.quantised import FP8, FP8_BY_BLOCK, FP8_BY_ROW, INT8, NVFP4, Scheme

SCHEMES = {"int8": INT8, "fp8_by_block": FP8_BY_BLOCK, "fp8_by_row": FP8_BY_ROW, "nvfp4": NVFP4}


class GroupedHeads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class LatentHeads(NamedTuple):
    heads: int
    kv_rank: int
    rope_dim: int
    value_dim: int


Heads = GroupedHeads | LatentHeads


class Projection(NamedTuple):
    outputs: int
    inputs: int
    bias: bool = False
    add: bool = False
    activation: str | None = None  # with one, it is gated
    scheme: Scheme | None = None


@dataclass(frozen=True)
class Shapes:
    hidden_size: int
    vocab_size: int
    activation: str
    projections: tuple[Projection, ...]
    attention: tuple[Heads, ...]
    experts: Experts | None
    normed_head_dim: int | None  # if queries and keys are normalised
    expert_schemes: tuple[Scheme | None, ...]  # None is plain
    fp8_kv_cache: tuple[bool, ...]  # attention is checked with each of these,
    windowed: tuple[bool, ...]  # and each of these
    tokens_per_block: int


def model_shapes(whole: ModelSpec, config: EngineConfig, shard: Shard) -> Shapes:
    """As one rank has them."""
    spec = shard.narrow(whole)
    unquantised = INT8 if config.quantization == "int8" else None
    schemes = _declared_schemes(spec) or (unquantised,)
    heads: Heads
    if latent := spec.latent:
        heads = LatentHeads(spec.heads, latent.kv_rank, latent.rope_dim, latent.value_dim)
        qkv_size = latent.query_rank + spec.kv_width
        attended_size = spec.heads * latent.value_dim
    else:
        heads = GroupedHeads(spec.heads, spec.kv_heads, spec.head_dim)
        attended_size = spec.heads * spec.head_dim
        qkv_size = attended_size + spec.kv_width
    projections = [
        Projection(qkv_size, spec.hidden_size, spec.qkv_bias),
        Projection(spec.hidden_size, attended_size, spec.output_bias, add=True),
    ]
    if mlp_size := _mlp_size(spec):
        projections.append(Projection(mlp_size, spec.hidden_size, spec.mlp_bias, activation=spec.activation))
        projections.append(Projection(spec.hidden_size, mlp_size, spec.mlp_bias, add=True))
    lm_head = Projection(spec.vocab_size // shard.tensor.count, spec.hidden_size, scheme=unquantised)
    return Shapes(
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
        activation=spec.activation,
        projections=(*_in_schemes(projections, schemes), lm_head),
        attention=(heads,),
        experts=spec.experts,
        normed_head_dim=spec.head_dim if spec.qk_norm else None,
        expert_schemes=schemes,
        fp8_kv_cache=(config.kv_cache_config.dtype == "fp8",),
        windowed=tuple(sorted({window is not None for window in spec.windows})),
        tokens_per_block=config.kv_cache_config.tokens_per_block,
    )


def _in_schemes(projections: Sequence[Projection], schemes: Iterable[Scheme | None]) -> list[Projection]:
    return [projection._replace(scheme=scheme) for scheme in schemes for projection in projections]


def _declared_schemes(spec: ModelSpec) -> tuple[Scheme, ...]:
    if not spec.quantization:
        return ()
    names = {spec.quantization.scheme, *(name for _, name in spec.quantization.by_module)}
    return tuple(scheme for name, scheme in SCHEMES.items() if name in names)


def _mlp_size(spec: ModelSpec) -> int:
    """Of the MLP that every token goes through. 0 if there are only routed experts."""
    return spec.experts.shared_size if spec.experts and not spec.experts.dense_layers else spec.intermediate_size


def default_shapes(config: EngineConfig, on_gpu: bool) -> Shapes:
    """A GPU gets the sizes of Llama-3.1-8B, and DeepSeek's attention as one of eight ranks has it."""
    if on_gpu:
        hidden_size = 4096
        mlp_size = 14336
        vocab_size = 128256
        grouped = GroupedHeads(heads=32, kv_heads=8, head_dim=128)
        latent = LatentHeads(heads=16, kv_rank=512, rope_dim=64, value_dim=128)
    else:
        hidden_size = 768
        mlp_size = 2048
        vocab_size = 16000
        grouped = GroupedHeads(heads=12, kv_heads=4, head_dim=64)
        latent = LatentHeads(heads=8, kv_rank=128, rope_dim=32, value_dim=64)
    qkv = Projection((grouped.heads + 2 * grouped.kv_heads) * grouped.head_dim, hidden_size)
    gate_up = Projection(mlp_size, hidden_size, activation="silu")
    down = Projection(hidden_size, mlp_size, bias=True, add=True)
    # Each is compiled once for each tile. A quantised `qkv` would show nothing that a quantised `down` does not.
    mlps = _in_schemes([gate_up, down], [None, *SCHEMES.values()])
    return Shapes(
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        activation="silu",
        projections=(qkv, *mlps, Projection(vocab_size, hidden_size)),
        attention=(grouped, latent),
        experts=Experts(count=32, chosen=4, size=256, scoring="sigmoid", groups=4, kept_groups=2, scale=2.5),
        normed_head_dim=grouped.head_dim,
        expert_schemes=(None, FP8_BY_BLOCK),
        fp8_kv_cache=(False, True),
        windowed=(False, True),
        tokens_per_block=config.kv_cache_config.tokens_per_block,
    )


def foreign_shapes(config: EngineConfig) -> Shapes:
    """For a model that transformers' code runs. Its shapes are known only once it has been loaded."""
    shapes = default_shapes(config, on_gpu=False)
    scheme = INT8 if config.quantization == "int8" else None
    return replace(
        shapes,
        projections=(shapes.projections[0]._replace(scheme=scheme),),
        attention=shapes.attention[:1],
        experts=None,
        normed_head_dim=None,
        fp8_kv_cache=(config.kv_cache_config.dtype == "fp8",),
    )


def kv_cache_dtype(model_dtype: torch.dtype, fp8: bool) -> torch.dtype:
    return FP8 if fp8 else model_dtype


def describe_weights(scheme: Scheme | None) -> str:
    return next((name for name, known in SCHEMES.items() if known == scheme), "plain") + " weights"


def describe_projection(projection: Projection) -> str:
    ungated = "linear with add" if projection.add else "linear"
    kernel = "gated_linear" if projection.activation else ungated
    return f"{kernel}, {projection.inputs} to {projection.outputs}, {describe_weights(projection.scheme)}"


def describe_heads(heads: Heads) -> str:
    if isinstance(heads, LatentHeads):
        return f"latent_attention, {heads.heads} heads of rank {heads.kv_rank}"
    return f"attention, {heads.heads}/{heads.kv_heads} heads of {heads.head_dim}"
