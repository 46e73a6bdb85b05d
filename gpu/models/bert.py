"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it only in their positions and their classifier."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import ModelInfo
from ...protocol.pooling import HeadLayer
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..layers.activations import parse_plain_activation
from ..layers.context import LoadContext
from ..layers.full_attention import FullAttentionSpec
from ..layers.linear import as_operand
from ..layers.norm import LayerNormSpec
from ..layers.plain_mlp import PlainMlpSpec
from .spec import Count, Size

BODY_PREFIX = re.compile(r"^(bert|roberta)\.")
OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}
# The heads of pre-training, and tables that follow from config.json.
IDLE_TENSORS = re.compile(r"^(cls|lm_head|pooler)\.|^embeddings\.(position|token_type)_ids$")


class BertSpec(Struct, frozen=True, kw_only=True):
    """As a `ModelSpec` is for a decoder: each field is a key of config.json that is read."""

    model_type: ClassVar[str] = "bert"
    classifier_names: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Size
    max_position_embeddings: Size
    type_vocab_size: Size
    hidden_act: str
    layer_norm_eps: float
    position_embedding_type: str = "absolute"
    is_decoder: bool = False

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    def position_ids(self, tokens: Sequence[int]) -> Iterable[int]:
        return range(len(tokens))

    @property
    def attention(self) -> FullAttentionSpec:
        return FullAttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            qkv_names=("self.query", "self.key", "self.value"),
            output_name="output.dense",
        )

    @property
    def mlp(self) -> PlainMlpSpec:
        return PlainMlpSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=parse_plain_activation(self.hidden_act),
            bias=True,
            up_name="intermediate.dense",
            down_name="output.dense",
        )

    @property
    def norm(self) -> LayerNormSpec:
        return LayerNormSpec(self.hidden_size, self.layer_norm_eps)

    def classifier(self, labels: int) -> tuple[HeadLayer, ...]:
        """It reads the first token."""
        inner, outer = self.classifier_names
        size = self.hidden_size
        return HeadLayer(inner, size, size, bias=True, tanh=True), HeadLayer(outer, size, labels, bias=True)

    def info(self) -> ModelInfo:
        if self.position_embedding_type != "absolute":
            raise ConfigError(
                f"the position_embedding_type {self.position_embedding_type!r} is not supported; "
                "use a model with absolute positions"
            )
        if self.is_decoder:
            raise ConfigError(f"{self.model_type} is not supported with is_decoder; use an encoder's checkpoint")
        if self.max_positions < 1:
            raise ConfigError("config.json: pad_token_id leaves none of max_position_embeddings for text; correct it")
        return ModelInfo(
            family=self.model_type,
            resolved_config=json.dumps(msgspec.to_builtins(self), sort_keys=True),
            vocab_size=self.vocab_size,
            max_positions=self.max_positions,
            layers=self.num_hidden_layers,
            cache_numbers=(None,) * self.num_hidden_layers,
            split_sizes=(*self.attention.split_sizes, *self.mlp.split_sizes),
        )


class RobertaSpec(BertSpec, frozen=True, kw_only=True):
    model_type = "roberta"
    classifier_names = "classifier.dense", "classifier.out_proj"

    pad_token_id: Count

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def position_ids(self, tokens: Sequence[int]) -> Iterable[int]:
        """They begin after the padding token's id, which is also that token's position wherever it stands."""
        pad = self.pad_token_id
        counts = accumulate(token != pad for token in tokens)
        return [pad if token == pad else pad + count for token, count in zip(tokens, counts, strict=True)]


class XlmRobertaSpec(RobertaSpec, frozen=True, kw_only=True):
    model_type = "xlm-roberta"


ENCODERS = {spec.model_type: spec for spec in (BertSpec, RobertaSpec, XlmRobertaSpec)}


def encoder_spec(model: ModelInfo) -> BertSpec:
    return msgspec.convert(json.loads(model.resolved_config), ENCODERS[model.family])


def encoder_tensor_name(stored: str) -> str:
    """As the encoder by itself would have saved it today."""
    module, _, kind = BODY_PREFIX.sub("", stored).rpartition(".")
    return f"{module}.{OLD_NORM_NAMES.get(kind, kind)}"


@dataclass(frozen=True, kw_only=True)
class EncoderRows(Rows):
    """A step of whole sequences."""

    position_ids: Tensor  # [rows]
    token_types: Tensor  # [rows]
    encoder_tiles: Tensor  # for `Kernels.full_attention`


class BertEncoder:
    def __init__(self, context: LoadContext, spec: BertSpec) -> None:
        self.ops = context.ops
        if f"encoder.layer.{spec.num_hidden_layers}.output.LayerNorm.weight" in context.weights:
            raise ConfigError(
                f"the weights have more than the {spec.num_hidden_layers} layers of config.json; correct it"
            )

        words = context.weights.matrix("embeddings.word_embeddings.weight", spec.vocab_size, spec.hidden_size)
        self.words = self.ops.pack_embedding(words)
        self.token_types = context.table(
            "embeddings.token_type_embeddings.weight", spec.type_vocab_size, spec.hidden_size
        )
        self.positions = context.table(
            "embeddings.position_embeddings.weight", spec.max_position_embeddings, spec.hidden_size
        )
        self.norm = spec.norm.load(context, "embeddings.LayerNorm")
        self.layers = [BertLayer(context, f"encoder.layer.{layer}", spec) for layer in range(spec.num_hidden_layers)]

    def __call__(self, tokens: Tensor, rows: EncoderRows, hidden: Tensor, buffers: Buffers) -> None:
        self.ops.embed(tokens, rows, self.words, 1.0, hidden)
        self.ops.gather(self.token_types, rows.token_types, hidden, add=True)
        self.ops.gather(self.positions, rows.position_ids, hidden, add=True)
        self.norm(hidden, hidden)
        for layer in self.layers:
            layer(hidden, rows.encoder_tiles, buffers)


class BertLayer:
    """Attention and then an MLP, each added to the residual stream, which is normalised after each."""

    def __init__(self, context: LoadContext, name: str, spec: BertSpec) -> None:
        self.ops = context.ops
        self.peers = context.peers
        self.attention = spec.attention.load(context, f"{name}.attention")
        self.attention_norm = spec.norm.load(context, f"{name}.attention.output.LayerNorm")
        self.mlp = spec.mlp.load(context, name)
        self.mlp_norm = spec.norm.load(context, f"{name}.output.LayerNorm")

    def __call__(self, hidden: Tensor, tiles: Tensor, buffers: Buffers) -> None:
        attended = self.attention(as_operand(self.ops, hidden, buffers), tiles, buffers)
        with self.peers.summing(hidden, buffers):
            self.ops.linear(attended, self.attention.output, hidden, add=True)
        self.attention_norm(hidden, hidden)

        activated = self.mlp(as_operand(self.ops, hidden, buffers), buffers)
        with self.peers.summing(hidden, buffers):
            self.ops.linear(activated, self.mlp.down, hidden, add=True)
        self.mlp_norm(hidden, hidden)
