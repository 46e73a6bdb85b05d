"""What config.json says of a model that is pooled. The front process adds what sentence-transformers' files say."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import transformers
from msgspec import Meta, Struct, structs

from ....protocol.errors import ConfigError
from ....protocol.ignored_settings import ignored_keys
from ....protocol.model_info import ModelInfo
from ....protocol.pooling import HeadLayer, Pooling, PoolingMode, ScoreActivation, parse_score_activation
from ..bert import ENCODERS
from .ignored import READ_FOR_ALL

Keys = TypeVar("Keys", bound=Struct)

CLASSIFIER = "ForSequenceClassification"
DECODER_BODY = "Model"
ENCODER_ARCHITECTURES = "Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER
# They matter only in training, or to a head that predicts tokens.
INERT_IN_ENCODERS = (
    *("attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout", "tie_word_embeddings"),
    *("output_past", "directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
    *("pooler_size_per_head", "pooler_type"),
)


class CrossEncoderKeys(Struct):
    activation_fn: str | None = None


class ClassifierKeys(Struct):
    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, Meta(ge=1, le=2**20)] = 2
    problem_type: str | None = None
    pad_token_id: int | None = None
    sentence_transformers: CrossEncoderKeys | None = None
    sbert_ce_default_activation_function: str | None = None  # where early releases kept the same


def read_encoder(raw: dict[str, Any], architecture: str | None, name: str) -> ModelInfo:
    if architecture and not architecture.endswith(ENCODER_ARCHITECTURES):
        raise ConfigError(
            f"{name} has the architecture {architecture!r}, which is not supported; "
            f"use an encoder for embeddings, or one whose architecture ends in {CLASSIFIER}"
        )
    family = ENCODERS[raw["model_type"]]
    defaults = transformers.CONFIG_MAPPING[family.model_type]().to_dict()
    spec = _convert(defaults | raw, family, name)
    read = {*READ_FOR_ALL, *family.__struct_fields__, *ClassifierKeys.__struct_fields__, *INERT_IN_ENCODERS}
    info = structs.replace(spec.info(), ignored_keys=tuple(ignored_keys(raw, read)))
    if not (architecture or "").endswith(CLASSIFIER):
        return structs.replace(info, pooling=Pooling(mode=PoolingMode.MEAN, hidden_size=spec.hidden_size))
    pooling = _classifier(_convert(raw, ClassifierKeys, name), PoolingMode.CLS, spec.hidden_size)
    return structs.replace(info, pooling=structs.replace(pooling, head=spec.classifier(len(pooling.labels))))


def as_pooled_decoder(
    info: ModelInfo, hidden_size: int, raw: Mapping[str, Any], architecture: str | None, name: str
) -> ModelInfo:
    if not (architecture or "").endswith(CLASSIFIER):
        is_bare = (architecture or "").endswith(DECODER_BODY)  # sentence-transformers then takes the mean
        mode = PoolingMode.MEAN if is_bare else PoolingMode.LAST_TOKEN
        return structs.replace(info, pooling=Pooling(mode=mode, hidden_size=hidden_size))
    keys = _convert(raw, ClassifierKeys, name)
    pooling = _classifier(keys, PoolingMode.LAST_TOKEN, hidden_size)
    head = HeadLayer("score", hidden_size, len(pooling.labels), bias=False)
    return structs.replace(
        info,
        pooling=structs.replace(pooling, head=(head,), pad_token=keys.pad_token_id),
        ignored_keys=tuple(key for key in info.ignored_keys if key not in ClassifierKeys.__struct_fields__),
    )


def _classifier(keys: ClassifierKeys, mode: PoolingMode, hidden_size: int) -> Pooling:
    """Classes get their probabilities as from transformers' pipeline, and pairs their score as from a CrossEncoder."""
    names = keys.id2label or {}
    labels = tuple(names.get(index, f"LABEL_{index}") for index in range(len(names) or keys.num_labels))
    activation: ScoreActivation = "softmax"
    if keys.problem_type == "regression":
        activation = "identity"
    elif keys.problem_type == "multi_label_classification" or len(labels) == 1:
        activation = "sigmoid"
    cross_encoder = keys.sentence_transformers or CrossEncoderKeys()
    named = cross_encoder.activation_fn or keys.sbert_ce_default_activation_function
    return Pooling(
        mode=mode,
        hidden_size=hidden_size,
        labels=labels,
        class_activation=activation,
        score_activation=parse_score_activation(named) if named else "sigmoid",
    )


def _convert(raw: Mapping[str, Any], kind: type[Keys], name: str) -> Keys:
    try:
        return msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json of {name}: {error}; repair it or download it again") from None
