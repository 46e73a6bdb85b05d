"""A rank's means of reading images: the encoder, and the text model's multimodal RoPE."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.vision import Vision
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..parallel.peers import Peers
from .registry import vision_spec
from .spec import ModelSpec
from .vision import ImageEncoder, VisionSpec


class MultimodalRope(NamedTuple):
    table: Tensor  # the text model's, by position
    axes: Tensor  # for each of its columns, the coordinate that is the position there
    unrotated: Tensor  # a table that turns nothing


class VisionModel(NamedTuple):
    spec: VisionSpec
    encoder: ImageEncoder | None  # a pipeline's stage has one if any of the encoder's results go into it
    rope: MultimodalRope | None


def load_vision_model(context: LoadContext, vision: Vision, text: ModelSpec) -> VisionModel:
    spec = vision_spec(vision)
    first_layer = context.peers.shard.stage.of(text.num_hidden_layers).start
    encoder = None
    if first_layer < max(spec.levels - 1, 1):
        whole = LoadContext(context.ops, context.weights.unrounded(), Peers(), context.positions)
        try:
            encoder = spec.load(whole, text)
        except ConfigError as error:
            raise ConfigError(f"{error}, or do without its image encoder by setting language_model_only") from None
    return VisionModel(spec, encoder, _load_rope(context, spec, text))


def _load_rope(context: LoadContext, spec: VisionSpec, text: ModelSpec) -> MultimodalRope | None:
    layers = map(text.attention, range(text.num_hidden_layers))
    attention = next((layer for layer in layers if isinstance(layer, AttentionSpec)), None)
    if not attention:
        return None
    table = context.rotations(attention.rope, attention.head_dim)
    if not (axes := spec.rope_axes(text, table.shape[1] // 2)):
        return None
    return MultimodalRope(table, context.ops.device.put(torch.tensor(axes * 2)), context.rotations(None, 0))
