"""Rotary position embeddings, and the ways in which checkpoints stretch them to longer contexts."""

import math

import torch
from torch import Tensor

from ...protocol.model import LinearRope, Llama3Rope, Rope, YarnRope


def rotation_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions, head_dim]: the cosines, then the sines."""
    frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    magnitude = 1.0
    match rope:
        case LinearRope():
            frequencies = frequencies / rope.factor
        case Llama3Rope():
            turns = rope.original_max_position_embeddings * frequencies / math.tau
            kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / rope.factor, frequencies, kept)
        case YarnRope():
            frequencies = torch.lerp(frequencies, frequencies / rope.factor, _yarn_ramp(rope, head_dim))
            magnitude = _yarn_magnitude(rope)
    # The angles are rounded to float32, as they were in training.
    angles = torch.outer(torch.arange(positions).float(), frequencies).double()
    return torch.cat([(angles.cos() * magnitude).float(), (angles.sin() * magnitude).float()], dim=1)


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
