"""From the configs of a model and its drafter to a `ModelInfo`. It runs in a worker, before weights are downloaded."""

import json
from collections.abc import Mapping
from typing import Any, cast, get_args

import msgspec
import transformers
from msgspec import Struct, structs

from ....protocol.errors import ConfigError
from ....protocol.messages.config_reader import ModelConfigFile, ReadConfig
from ....protocol.model_info import CachedLayer, Dtype, ModelInfo
from ...weights.gguf_tensors import is_readable
from ...weights.gguf_weights import GgufNames, unused_tensor
from ..bert import ENCODERS
from ..description import describe_model
from ..eagle3 import Eagle3Spec, flatten_eagle3_config
from ..foreign.config import read_foreign_config
from ..gguf_config import GgufConfig
from ..registry import FAMILIES, GGUF_FAMILIES, GGUF_FAMILIES_WITH_EXPERTS, native_types, spec_class
from ..spec import ModelSpec
from .ignored import ignored_in_config
from .pooling import CLASSIFIER, DECODER_BODY, as_pooled_decoder, read_encoder
from .resolving import Spec, resolve
from .vision import why_no_images, with_vision
from .wrappers import text_section, unwrap

# Each of these changes what is computed, so it is refused unless the family reads it.
FEATURE_KEYS = "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"


class CommonKeys(Struct):
    """transformers' defaults for these would be guesses, so they are read as they stand."""

    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None


def read_config(request: ReadConfig) -> ModelInfo:
    transformers.logging.set_verbosity_error()
    name = request.target.model
    raw = json.loads(request.target.json)
    if request.runner == "pooling" or (request.runner == "auto" and _is_made_for_pooling(raw)):
        return _read_pooled(request.target, raw)
    if _is_made_for_pooling(raw):
        raise ConfigError(f"{name} has no head that predicts tokens, so it cannot generate; set runner to pooling")
    if not request.target.is_gguf and not _is_native(raw):
        info = _with_common_keys(read_foreign_config(raw, _architecture(raw), request), text_section(raw), name)
        return structs.replace(info, why_no_images=why_no_images(raw))

    spec, info = _read_file(request.target)
    info = with_vision(info, spec, raw, request)
    match request.decoding_type, request.drafter:
        case "MTP", _:
            drafter = _mtp_info(spec, name)
        case "Eagle3", ModelConfigFile() as file:
            drafter = _eagle3_info(file, spec, request.eagle3_layers_to_capture)
        case "DraftTarget", ModelConfigFile() as file:
            _, drafter = _read_file(file)
            drafter = structs.replace(drafter, is_replicated=True)
        case _:
            return info
    return structs.replace(info, drafter=drafter)


def _is_made_for_pooling(raw: dict[str, Any]) -> bool:
    architecture = _architecture(raw) or ""
    if str(raw.get("model_type")) in ENCODERS:
        return not raw.get("is_decoder")
    if _is_native(raw):
        return architecture.endswith((DECODER_BODY, CLASSIFIER))
    return architecture.endswith((CLASSIFIER, "ForMaskedLM"))


def _read_pooled(file: ModelConfigFile, raw: dict[str, Any]) -> ModelInfo:
    name = file.model
    architecture = _architecture(raw)
    if str(raw.get("model_type")) in ENCODERS:
        return _with_common_keys(read_encoder(raw, architecture, name), raw, name)
    if file.is_gguf:
        raise ConfigError(f"{name} is a GGUF file, which cannot be used for pooling; use the model's safetensors")
    if not _is_native(raw):
        raise ConfigError(
            f"{name} has the model_type {raw.get('model_type')!r}, which is not supported for pooling; "
            f"use one of these: {', '.join([*ENCODERS, *native_types()])}"
        )
    spec, info = _read_native(raw | {"architectures": None} if _is_made_for_pooling(raw) else raw, name)
    return as_pooled_decoder(info, spec.hidden_size, raw, architecture, name)


def _read_file(file: ModelConfigFile) -> tuple[ModelSpec, ModelInfo]:
    raw = json.loads(file.json)
    if not file.is_gguf:
        return _read_native(raw, file.model)
    try:
        return _read_gguf(msgspec.convert(raw, GgufConfig))
    except ConfigError as error:
        cause = str(error).replace("config.json of the file", "its header").replace("config.json", "its header")
        raise ConfigError(f"{file.model}: {cause}") from None


def _read_gguf(gguf: GgufConfig) -> tuple[ModelSpec, ModelInfo]:
    families = GGUF_FAMILIES | GGUF_FAMILIES_WITH_EXPERTS if gguf.keys.get("expert_count") else GGUF_FAMILIES
    if gguf.architecture not in families:
        raise ConfigError(
            f"the architecture {gguf.architecture!r} is not supported in a GGUF file; "
            f"use the model's safetensors, or a file of one of these: {', '.join(families)}"
        )
    family = spec_class(families[gguf.architecture])
    names = GgufNames(family.gguf_names)
    for name, (kind, _) in gguf.tensors.items():
        if not names.in_checkpoint(name):
            raise unused_tensor(f"the tensor {name}")
        if not is_readable(kind):
            raise ConfigError(f"the tensor {name} has the type {kind}, which cannot be read; use a Q4_K_M file")

    config = family.config_from_gguf(gguf)
    ignored_keys = gguf.check_unread_keys()
    spec = resolve(family, config, "the file")
    types = tuple(sorted({kind for kind, _ in gguf.tensors.values()}))
    return spec, structs.replace(
        describe_model(spec), dtype=config["dtype"], ignored_keys=ignored_keys, gguf_types=types
    )


def _is_native(raw: dict[str, Any]) -> bool:
    text, _ = unwrap(raw)
    return str(text.get("model_type")) in FAMILIES


def _read_native(raw: dict[str, Any], name: str) -> tuple[ModelSpec, ModelInfo]:
    text, wrapper = unwrap(raw)
    architecture = _architecture(raw)
    endings = ("ForCausalLM", "ForConditionalGeneration") if wrapper else "ForCausalLM"
    if not _is_native(raw) or (architecture and not architecture.endswith(endings)):
        raise _unsupported_architecture(raw, name)

    spec = _resolve_supported(spec_class(text["model_type"]), text, name)
    info = structs.replace(
        describe_model(spec),
        family=text["model_type"],
        wrapper_config=json.dumps(wrapper, sort_keys=True) if wrapper else "",
        ignored_keys=ignored_in_config(spec, text, wrapper),
    )
    return spec, _with_common_keys(info, text, name)


def _resolve_supported(family: type[Spec], raw: dict[str, Any], name: str) -> Spec:
    for key in FEATURE_KEYS:
        if raw.get(key) and key not in family.__struct_fields__:
            raise ConfigError(f"{name} uses {key}, which is not supported; use a model without it")
    if raw.get("is_causal") is False:
        raise ConfigError(f"{name} has is_causal: false, so its tokens see those after them; use a causal model")
    return resolve(family, raw, name)


def _architecture(raw: Mapping[str, Any]) -> str | None:
    architectures = raw.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else None


def _unsupported_architecture(raw: Mapping[str, Any], name: str) -> ConfigError:
    return ConfigError(
        f"{name} has the architecture {_architecture(raw) or raw.get('model_type')!r}, which is not "
        f"supported; use a causal language model of one of these types: {', '.join(native_types())}"
    )


def _with_common_keys(info: ModelInfo, raw: Mapping[str, Any], name: str) -> ModelInfo:
    try:
        keys = msgspec.convert(raw, CommonKeys, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"config.json of {name}: {error}; repair it or download it again") from None
    stored = keys.dtype or keys.torch_dtype
    dtype = cast(Dtype, stored if stored in get_args(Dtype) else info.dtype)
    end_tokens = [keys.eos_token_id] if isinstance(keys.eos_token_id, int) else keys.eos_token_id or []
    return structs.replace(info, dtype=dtype, end_tokens=tuple(t for t in end_tokens if 0 <= t < info.vocab_size))


def _mtp_info(target: ModelSpec, name: str) -> ModelInfo:
    if not target.mtp_layers:
        raise ConfigError(f"{name} has no MTP layer; use another decoding_type, such as NGram")
    return structs.replace(
        describe_model(target),
        layers=1,
        cached_layers=(_after_a_state(target.cached_layer(target.num_hidden_layers)),),
        cache_numbers=(),
        identifying_tensor=f"{target.mtp_names.merge}.weight",
    )


def _eagle3_info(file: ModelConfigFile, target: ModelSpec, layers_to_capture: tuple[int, ...]) -> ModelInfo:
    if file.is_gguf:
        raise ConfigError(f"{file.model} is a GGUF file, which Eagle3 cannot use; name the drafter's own checkpoint")
    raw = flatten_eagle3_config(json.loads(file.json), file.model)
    spec = _resolve_supported(Eagle3Spec, raw, file.model)
    spec.check_fits(target, file.model)
    captured_layers = spec.captured_layers(target, layers_to_capture)
    if raw.get("num_aux_hidden_states") == len(captured_layers):  # then it is true anyway
        del raw["num_aux_hidden_states"]
    return structs.replace(
        describe_model(spec),
        cached_layers=(_after_a_state(spec.cached_layer(0)),),
        ignored_keys=ignored_in_config(spec, raw),
        is_replicated=True,
        captured_layers=captured_layers,
    )


def _after_a_state(layer: CachedLayer) -> CachedLayer:
    return structs.replace(layer, first_position=1)
