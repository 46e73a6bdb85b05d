"""Rotary position embeddings, and the ways in which checkpoints stretch them to longer contexts."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, assert_never

import msgspec
import torch
from msgspec import Meta, Struct
from torch import Tensor

from ...protocol.errors import ConfigError

Positive = Annotated[float, Meta(gt=0)]
ROPE_FACTORS = "model.rope_factors"  # weights may have this vector, which divides the frequencies
ROPE_TYPES = "default", "linear", "llama3", "yarn", "proportional"
FLOAT64_ERROR = 2.0**-48  # more than any machine's cosine or sine is off by


# The fields of these classes are the keys of `rope_parameters` in config.json.
class _RopeBase(Struct, frozen=True, tag_field="rope_type", kw_only=True):
    rope_theta: Positive
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = (
        1.0  # the share of each head, from its start, that turns
    )

    def rotated_dims(self, head_dim: int) -> int:
        dims = int(head_dim * self.partial_rotary_factor)
        if dims % 2 or not dims:
            raise ConfigError(
                f"config.json: partial_rotary_factor would rotate {dims} of a head's {head_dim} columns, "
                "but RoPE turns pairs; correct it"
            )
        return dims


class PlainRope(_RopeBase, frozen=True, tag="default", kw_only=True):
    pass


class LinearRope(_RopeBase, frozen=True, tag="linear", kw_only=True):
    factor: Positive


class Llama3Rope(_RopeBase, frozen=True, tag="llama3", kw_only=True):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive


class YarnRope(_RopeBase, frozen=True, tag="yarn", kw_only=True):
    factor: Positive
    original_max_position_embeddings: Positive
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None  # stands for the magnitude that the other fields would give
    attn_factor: Positive = 1.0  # multiplies that magnitude
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class ProportionalRope(_RopeBase, frozen=True, tag="proportional", kw_only=True):
    """It pairs columns and sets frequencies as for a whole head. The pairs beyond its share then stand still."""

    factor: Positive = 1.0

    def rotated_dims(self, head_dim: int) -> int:
        return head_dim


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope | ProportionalRope


class QueryScaling(Struct, frozen=True):
    """A query grows by beta times the logarithm of 1 plus the number of whole original contexts before it."""

    llama_4_scaling_beta: float
    original_max_position_embeddings: Annotated[int, Meta(ge=1)]


def parse_rope(parameters: Mapping[str, Any]) -> Rope:
    """`parameters` are in transformers' standard spelling."""
    rope_type = parameters.get("rope_type")
    if rope_type not in ROPE_TYPES:
        raise ConfigError(f"the RoPE scaling {rope_type!r} is not supported; use a model with {', '.join(ROPE_TYPES)}")
    try:
        rope: Rope = msgspec.convert(parameters, Rope, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json: in the RoPE scaling {rope_type!r}: {error}; correct it") from None
    return rope


def rotation_table(rope: Rope | None, head_dim: int, positions: int, factors: Tensor | None = None) -> Tensor:
    """[positions, rotated columns of a head]: the cosines, then the sines. Without a RoPE, one pair turns by 0."""
    if not rope:
        return torch.tensor([1.0, 0.0]).repeat(positions, 1)
    frequencies, magnitude = _frequencies(rope, rope.rotated_dims(head_dim))
    if factors is not None:
        frequencies = frequencies / factors
    # The angles are rounded to float32, as they were in training.
    turning = int(frequencies.count_nonzero())  # any that stand still come last
    angles = torch.outer(torch.arange(positions).float(), frequencies[:turning]).double()
    cosines = torch.full([positions, len(frequencies)], magnitude, dtype=torch.float32)
    sines = torch.zeros_like(cosines)
    cosines[:, :turning] = _nearest_floats("cos", angles, magnitude)
    sines[:, :turning] = _nearest_floats("sin", angles, magnitude)
    return torch.cat([cosines, sines], dim=1)


def _nearest_floats(function: Literal["cos", "sin"], angles: Tensor, magnitude: float) -> Tensor:
    """The float32 that are nearest to the true values, and so the same on every machine."""
    estimates: Tensor = getattr(torch, function)(angles).mul_(magnitude)
    nearest = (estimates * (1 - FLOAT64_ERROR)).float()
    in_doubt = nearest != estimates.mul_(1 + FLOAT64_ERROR).float()  # about one in ten million
    for position, pair in in_doubt.nonzero().tolist():
        import mpmath  # it takes a while, and most tables do not need it

        with mpmath.workprec(100):
            nearest[position, pair] = float(getattr(mpmath, function)(float(angles[position, pair])) * magnitude)
    return nearest


def _frequencies(rope: Rope, head_dim: int) -> tuple[Tensor, float]:
    """Each pair's frequency, and the magnitude of the rotations.

    transformers has functions for these, but its YaRN rounds differently, and importing it would slow every start.
    """
    # torch's pow and lerp round differently from one kind of CPU to another.
    theta = Decimal(torch.tensor(rope.rope_theta, dtype=torch.float32).item())
    exponents = torch.arange(0, head_dim, 2).float() / head_dim
    powers = [float(theta ** Decimal(exponent)) for exponent in exponents.tolist()]
    frequencies = 1 / torch.tensor(powers, dtype=torch.float32)
    match rope:
        case LinearRope():
            return frequencies / rope.factor, 1.0
        case Llama3Rope():
            turns = rope.original_max_position_embeddings * frequencies / math.tau
            kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
            return _interpolate(frequencies / rope.factor, frequencies, kept), 1.0
        case YarnRope():
            stretched = _interpolate(frequencies, frequencies / rope.factor, _yarn_ramp(rope, head_dim))
            return stretched, _yarn_magnitude(rope)
        case ProportionalRope():
            frequencies[int(rope.partial_rotary_factor * head_dim // 2) :] = 0
            return frequencies / rope.factor, 1.0
        case PlainRope():
            return frequencies, 1.0
        case _:
            assert_never(rope)


def _interpolate(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return (start.double() * (1 - weight.double()) + end.double() * weight.double()).float()


def _yarn_ramp(rope: YarnRope, head_dim: int) -> Tensor:
    """0 for the pairs that turn often within the original context, rising to 1 for those that turn seldom."""

    def pair_that_turns(times: float) -> float:
        return head_dim / 2 * math.log(rope.original_max_position_embeddings / (times * math.tau), rope.rope_theta)

    low = pair_that_turns(rope.beta_fast)
    high = pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_dim - 1)
    return ((torch.arange(head_dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_magnitude(rope: YarnRope) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return rope.attn_factor * (1 + growth)
