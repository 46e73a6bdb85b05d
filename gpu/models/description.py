"""What the rest of the engine learns of a model from its family's spec."""

import json

import msgspec

from ...protocol.model_info import ExpertSizes, ModelInfo
from ..layers.rope import YarnRope
from .spec import ModelSpec


def describe_model(spec: ModelSpec) -> ModelInfo:
    """It asks for every layer's spec, and so raises if any of them cannot be computed."""
    split_sizes = [size for part in spec.all_parts() for size in part.split_sizes]
    moe = spec.first_experts
    return ModelInfo(
        family=spec.model_type,
        resolved_config=json.dumps(msgspec.to_builtins(spec), sort_keys=True),
        dtype=spec.default_dtype,
        vocab_size=spec.vocab_size,
        max_positions=_max_positions(spec),
        layers=spec.num_hidden_layers,
        cached_layers=tuple(map(spec.cached_layer, spec.caching_layers)),
        cache_numbers=_cache_numbers(spec),
        split_sizes=tuple(dict.fromkeys(split_sizes)),
        why_no_pipeline=spec.why_no_pipeline,
        experts=ExpertSizes(moe.experts.count, moe.experts.size) if moe else None,
    )


def _max_positions(spec: ModelSpec) -> int:
    """Qwen's users switch YaRN on, and leave max_position_embeddings as it was."""
    ropes = map(spec.rope, spec.layers_with_rope)
    yarns = [rope for rope in ropes if isinstance(rope, YarnRope)]
    stretched = [int(rope.factor * rope.original_max_position_embeddings) for rope in yarns]
    return max([spec.max_position_embeddings, *stretched])


def _cache_numbers(spec: ModelSpec) -> tuple[int | None, ...]:
    """Which cache each layer uses. It is empty if each has its own."""
    owners = [spec.cache_owner(layer) for layer in range(spec.num_hidden_layers)]
    caching = spec.caching_layers
    if caching == owners:
        return ()
    return tuple(None if owner is None else caching.index(owner) for owner in owners)
