"""What is checked: the shapes and formats of one model, or default ones that have something of every family."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, assert_never

import torch
from msgspec import structs

from ...protocol.config.engine import EngineConfig
from ...protocol.model_info import ModelInfo
from ...protocol.parallel import Shard
from ...protocol.pooling import PoolingMode
from ...protocol.vision import Vision
from ..kernels.options import Activation, Experts, GatedActivation, PlainActivation, Scoring
from ..kernels.recurrences import UpdateRule
from ..layers.attention import AttentionSpec
from ..layers.experts import MoeSpec
from ..layers.latent_attention import LatentAttentionSpec
from ..layers.linear_attention import LinearAttentionSpec
from ..layers.mlp import MlpSpec
from ..layers.plain_mlp import PlainMlpSpec
from ..layers.short_convolution import ShortConvolutionSpec
from ..models.bert import encoder_spec
from ..models.registry import spec_of, vision_spec
from ..weights.gguf_blocks import BLOCK_TYPES
from ..weights.quantised import FP8, FP8_BY_BLOCK, FP8_BY_ROW, INT4, INT8, NVFP4, WHOLE_ROW, Scheme
from ..weights.random_weights import scheme_for
from .recurrent import ConvolvedChannels, ScannedHeads

SCHEMES = {"int8": INT8, "int4": INT4, "fp8_by_block": FP8_BY_BLOCK, "fp8_by_row": FP8_BY_ROW, "nvfp4": NVFP4}


class GroupedHeads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    sinks: bool = False
    soft_cap: float | None = None
    rotated_dims: int | None = None  # of each head; by default, all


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
    activation: Activation | None = None  # with one, it is gated
    scheme: Scheme | None = None


class EncoderShapes(NamedTuple):
    """Of a text encoder or an image encoder."""

    hidden_size: int
    heads: int
    head_dim: int
    activation: PlainActivation


@dataclass(frozen=True)
class Shapes:
    hidden_size: int
    vocab_size: int
    activation: GatedActivation | PlainActivation  # of the experts
    projections: tuple[Projection, ...]
    attention: tuple[Heads, ...]
    experts: Experts | None
    normed_head_dim: int | None  # if queries and keys are normalised
    expert_schemes: tuple[Scheme | None, ...]  # None is plain
    fp8_kv_cache: tuple[bool, ...]  # attention is checked with each of these,
    windowed: tuple[bool, ...]  # and each of these
    tokens_per_block: int
    expert_biases: bool = False
    logit_soft_cap: float | None = None
    recurrences: tuple[ConvolvedChannels | ScannedHeads, ...] = ()
    encoder: EncoderShapes | None = None
    pooling: PoolingMode | None = None
    adapter_rank: int | None = None  # if LoRA is enabled


def model_shapes(model: ModelInfo, config: EngineConfig, shard: Shard) -> Shapes:
    """As one rank has them. Each shape is listed once, however many layers have it."""
    if model.is_encoder:
        return _encoder_shapes(model, config, shard.tensor.count)
    spec = spec_of(model)
    ranks = shard.tensor.count
    parts = [part for layer in range(model.layers) for part in spec.layer_parts(layer)]
    attentions = [part for part in parts if isinstance(part, AttentionSpec | LatentAttentionSpec)]
    recurrences = [part for part in parts if isinstance(part, LinearAttentionSpec | ShortConvolutionSpec)]
    mlps = [part for part in parts if isinstance(part, MlpSpec | PlainMlpSpec | MoeSpec)]
    moe = next((mlp for mlp in mlps if isinstance(mlp, MoeSpec)), None)
    dense_mlps = [mlp.shared_expert if isinstance(mlp, MoeSpec) else mlp for mlp in mlps]
    qk_norms = [attention.qk_norm for attention in attentions if isinstance(attention, AttentionSpec)]

    heads = []
    projections = []
    for attention in attentions:
        layer_heads, *layer_projections = _attention_shapes(attention, ranks)
        heads.append(layer_heads)
        projections += layer_projections
    for recurrence in recurrences:
        projections += _recurrent_projections(recurrence, ranks)
    for mlp in filter(None, dense_mlps):
        projections += _mlp_projections(mlp, ranks)

    unquantised = SCHEMES[config.quantization] if config.quantization else None
    schemes = _declared_schemes(model) or (unquantised,)
    lm_head = Projection(spec.vocab_size // ranks, spec.hidden_size, scheme=INT8 if unquantised else None)
    return Shapes(
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
        activation=moe.activation if moe else Activation.SILU,
        projections=(*_in_schemes(list(dict.fromkeys(projections)), schemes), lm_head),
        attention=tuple(dict.fromkeys(heads)),
        experts=structs.replace(moe.experts, size=moe.experts.size // shard.expert_tensor.count) if moe else None,
        normed_head_dim=next((norm.size for norm in qk_norms if norm), None),
        expert_schemes=schemes,
        fp8_kv_cache=(config.kv_cache_config.dtype == "fp8",),
        windowed=tuple(sorted({layer.kind.window is not None for layer in model.cached_layers})),
        tokens_per_block=config.kv_cache_config.tokens_per_block,
        expert_biases=bool(moe and moe.bias),
        logit_soft_cap=spec.logit_soft_cap,
        encoder=_image_encoder_shapes(model.vision) if model.vision else None,
        pooling=model.pooling.mode if model.pooling else None,
        adapter_rank=config.lora_config.max_lora_rank if config.enable_lora else None,
        recurrences=tuple(dict.fromkeys(shape for part in recurrences for shape in _recurrent_shapes(part, ranks))),
    )


def _encoder_shapes(model: ModelInfo, config: EngineConfig, ranks: int) -> Shapes:
    assert model.pooling
    spec = encoder_spec(model)
    size = spec.hidden_size
    projections = [
        Projection(3 * size // ranks, size, bias=True),
        Projection(size, size // ranks, bias=True, add=True),
        Projection(spec.intermediate_size // ranks, size, bias=True),
        Projection(size, spec.intermediate_size // ranks, bias=True, add=True),
    ]
    schemes = _declared_schemes(model) or (SCHEMES[config.quantization] if config.quantization else None,)
    encoder = EncoderShapes(size, spec.attention.heads // ranks, spec.attention.head_dim, spec.mlp.activation)
    return replace(
        foreign_shapes(config),
        hidden_size=size,
        vocab_size=spec.vocab_size,
        projections=tuple(_in_schemes(projections, schemes)),
        attention=(),
        encoder=encoder,
        pooling=model.pooling.mode,
    )


def _image_encoder_shapes(vision: Vision) -> EncoderShapes:
    """Every rank holds all of it."""
    block = vision_spec(vision).block
    attention = block.attention
    return EncoderShapes(attention.hidden_size, attention.heads, attention.head_dim, block.mlp.activation)


def _attention_shapes(spec: AttentionSpec | LatentAttentionSpec, ranks: int) -> tuple[Heads, Projection, Projection]:
    """The heads, and the projections before and after them."""
    heads = spec.heads // ranks
    match spec:
        case AttentionSpec():
            kv_heads = max(spec.kv_heads // ranks, 1)
            rotated_dims = spec.rope.rotated_dims(spec.head_dim) if spec.rope else spec.head_dim
            partly = rotated_dims if rotated_dims < spec.head_dim else None
            return (
                GroupedHeads(heads, kv_heads, spec.head_dim, spec.sinks, spec.soft_cap, partly),
                Projection(
                    (heads * (1 + spec.output_gate) + 2 * kv_heads) * spec.head_dim, spec.hidden_size, spec.qkv_bias
                ),
                Projection(spec.hidden_size, heads * spec.head_dim, spec.output_bias, add=True),
            )
        case LatentAttentionSpec():
            return (
                LatentHeads(heads, spec.kv_rank, spec.rope_dim, spec.value_dim),
                Projection(spec.query_rank + spec.entry_size, spec.hidden_size, spec.bias),
                Projection(spec.hidden_size, heads * spec.value_dim, spec.bias, add=True),
            )
        case _:
            assert_never(spec)


def _recurrent_shapes(
    spec: LinearAttentionSpec | ShortConvolutionSpec, ranks: int
) -> Iterator[ConvolvedChannels | ScannedHeads]:
    convolution = spec.convolution
    units = convolution.channels // convolution.unit_channels // ranks
    yield ConvolvedChannels(units, convolution.unit_channels, convolution.width, convolution.silu)
    if isinstance(spec, LinearAttentionSpec):
        yield ScannedHeads(spec.rule, spec.heads // ranks, spec.key_heads // ranks, spec.key_dim, spec.value_dim)


def _recurrent_projections(spec: LinearAttentionSpec | ShortConvolutionSpec, ranks: int) -> list[Projection]:
    if isinstance(spec, LinearAttentionSpec):
        results = spec.value_size
        inputs = results + spec.input_width
    else:
        results = spec.hidden_size
        inputs = 3 * results
    return [
        Projection(inputs // ranks, spec.hidden_size, spec.bias),
        Projection(spec.hidden_size, results // ranks, spec.bias, add=True),
    ]


def _mlp_projections(spec: MlpSpec | PlainMlpSpec, ranks: int) -> list[Projection]:
    size = spec.intermediate_size // ranks
    gate_activation = spec.activation if isinstance(spec, MlpSpec) else None
    return [
        Projection(size, spec.hidden_size, spec.bias, activation=gate_activation),
        Projection(spec.hidden_size, size, spec.bias, add=True),
    ]


def _in_schemes(projections: Sequence[Projection], schemes: Iterable[Scheme | None]) -> list[Projection]:
    return [projection._replace(scheme=scheme) for scheme in schemes for projection in projections]


def _declared_schemes(model: ModelInfo) -> tuple[Scheme, ...]:
    if not model.quantization:
        return tuple(dict.fromkeys(BLOCK_TYPES[name].scheme for name in model.gguf_types if name in BLOCK_TYPES))
    return tuple(map(scheme_for, model.quantization.schemes))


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
    gate_up = Projection(mlp_size, hidden_size, activation=Activation.SILU)
    down = Projection(hidden_size, mlp_size, bias=True, add=True)
    # Each is compiled once for each tile. A quantised `qkv` would show nothing that a quantised `down` does not.
    mlps = _in_schemes([gate_up, down], [None, *SCHEMES.values()])
    return Shapes(
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        activation=Activation.SILU,
        projections=(qkv, *mlps, Projection(vocab_size, hidden_size)),
        attention=(grouped, grouped._replace(sinks=True, soft_cap=10.0), latent),
        experts=Experts(count=32, chosen=4, size=256, scoring=Scoring.SIGMOID, groups=4, kept_groups=2, scale=2.5),
        normed_head_dim=grouped.head_dim,
        expert_schemes=(None, FP8_BY_BLOCK),
        fp8_kv_cache=(False, True),
        windowed=(False, True),
        tokens_per_block=config.kv_cache_config.tokens_per_block,
        recurrences=(
            ConvolvedChannels(units=16, unit_channels=128, width=4, silu=True),
            ScannedHeads(UpdateRule.DELTA, heads=8, key_heads=4, key_dim=128, value_dim=128),
            ScannedHeads(UpdateRule.MAMBA2, heads=8, key_heads=2, key_dim=128, value_dim=64),
        ),
    )


def foreign_shapes(config: EngineConfig) -> Shapes:
    """For a model that transformers' code runs. Its shapes are known only once it has been loaded."""
    shapes = default_shapes(config, on_gpu=False)
    scheme = SCHEMES[config.quantization] if config.quantization else None
    return replace(
        shapes,
        projections=(shapes.projections[0]._replace(scheme=scheme),),
        attention=shapes.attention[:2],
        experts=None,
        normed_head_dim=None,
        recurrences=(),
        fp8_kv_cache=(config.kv_cache_config.dtype == "fp8",),
    )


def kv_cache_dtype(model_dtype: torch.dtype, fp8: bool) -> torch.dtype:
    return FP8 if fp8 else model_dtype


def describe_weights(scheme: Scheme | None) -> str:
    if not scheme:
        return "plain weights"
    grouping = "by row" if scheme.group == WHOLE_ROW else f"in groups of {scheme.group}"
    named = SCHEMES | {name: kind.scheme for name, kind in BLOCK_TYPES.items()}
    name = next((name for name, known in named.items() if known == scheme), None)
    return f"{name} weights" if name else f"{scheme.codes.value} weights {grouping}"


def describe_projection(projection: Projection) -> str:
    ungated = "linear with add" if projection.add else "linear"
    kernel = "gated_linear" if projection.activation else ungated
    return f"{kernel}, {projection.inputs} to {projection.outputs}, {describe_weights(projection.scheme)}"


def describe_heads(heads: Heads) -> str:
    if isinstance(heads, LatentHeads):
        return f"latent_attention, {heads.heads} heads of rank {heads.kv_rank}"
    options = ", sinks" * heads.sinks + ", soft cap" * bool(heads.soft_cap)
    return f"attention, {heads.heads}/{heads.kv_heads} heads of {heads.head_dim}{options}"
