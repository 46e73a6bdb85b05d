"""Resolving config.json: transformers' config classes supply the defaults, and know RoPE's older spellings."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import transformers
from msgspec import structs

from ....protocol.errors import ConfigError, first_line
from ..spec import LAYER_TYPES, ModelSpec

Spec = TypeVar("Spec", bound=ModelSpec)

ROPE_SECTIONS = "rope_scaling", "rope_parameters"
# Once transformers has moved these into `rope_parameters`, they are dropped, so that all spellings resolve alike.
MOVED_KEYS = "rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"


def resolve(spec_class: type[Spec], raw: Mapping[str, Any], model: str) -> Spec:
    config_class = transformers.CONFIG_MAPPING[spec_class.model_type]
    try:
        raw = config_class._decode_special_floats(dict(raw))  # transformers writes {"__float__": "Infinity"}
        given = _given_values(spec_class, raw, config_class.attribute_map)
        as_given = {key: given.pop(key) for key in spec_class.keys_read_as_given if key in given}
        config = _instantiate(config_class, given)
        keys = set(spec_class.__struct_fields__) - {*MOVED_KEYS, *spec_class.keys_read_as_given}
        resolved = {key: getattr(config, key) for key in keys if hasattr(config, key)}
        return msgspec.convert(resolved | as_given, spec_class, strict=False)
    except Exception as error:  # code that is not ours can raise anything
        raise ConfigError(f"config.json of {model}: {first_line(error)}; repair it or download it again") from None


def keys_read(spec: ModelSpec) -> set[str]:
    """The spec's fields, and the other names that transformers takes for them."""
    fields = set(spec.__struct_fields__)
    aliases = transformers.CONFIG_MAPPING[spec.model_type].attribute_map
    return fields | {alias for alias, key in aliases.items() if key in fields}


def _given_values(spec_class: type[ModelSpec], raw: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Those that the family reads. Their types are checked first, so that an error can name the key."""
    raw = {**raw, **{key: raw[alias] for alias, key in aliases.items() if raw.get(alias) is not None}}
    given = {}
    for field in structs.fields(spec_class):
        if field.name not in raw or (raw[field.name] is None and field.default is None):
            continue
        try:
            given[field.name] = msgspec.convert(copy.deepcopy(raw[field.name]), field.type, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"in {field.name}: {error}") from None
    for key in ROPE_SECTIONS:
        if given.get(key):
            given[key] = _without_nulls(given[key])  # transformers would fill in no default for them
    scaling = given.get("rope_scaling") or {}
    if "type" in scaling and not given.get("rope_parameters"):  # for Gemma, transformers overlooks this old name
        scaling.setdefault("rope_type", scaling.pop("type"))
    return given


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value is not None
    }


def _instantiate(config_class: Any, given: dict[str, Any]) -> Any:
    """What the class's constructor does, but for its validation.

    That refuses configs which we compute rightly, such as a Llama whose heads do not divide its hidden size.
    """
    config = config_class.__new__(config_class)
    undeclared = given | {"per_layer_config": None}  # with one, it would refuse to tell what differs by layer
    for field in dataclasses.fields(config_class):
        key = config_class.attribute_map.get(field.name, field.name)
        vars(config)[key] = undeclared.pop(key, copy.deepcopy(field.default))
    config._rope_type_labels = LAYER_TYPES  # so that any family may have a RoPE for each layer type
    config.__post_init__(**undeclared)
    config.standardize_rope_params()  # as its RoPE functions do first; it sees the undeclared keys only now
    return config
