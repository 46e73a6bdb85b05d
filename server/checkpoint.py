"""Reading what a checkpoint says about itself. All that can be refused is refused before weights are downloaded."""

import json
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast, get_args

import msgspec
from msgspec import Struct, structs

from ..protocol.config import EngineConfig
from ..protocol.errors import ConfigError, first_line
from ..protocol.model import Dtype, ModelSpec
from ..protocol.parallel import check_division
from .drafter_config import check_vocabulary, eagle3_spec, mtp_spec, within_windows
from .foreign_config import ForeignConfig, foreign_spec, is_foreign, parse_foreign_config
from .hub import find_file, find_folder
from .hub_config import HubConfig, model_spec, parse_hub_config
from .quantization_config import parse_quantization


class GenerationConfig(Struct):
    eos_token_id: int | list[int] | None = None


class TokenizerFile(Struct):
    model: dict[str, Any]


class ShardIndex(Struct):
    weight_map: dict[str, str]


def read_checkpoint(config: EngineConfig) -> tuple[ModelSpec, Path]:
    config.speculative_config.check()
    folder = find_folder(config.model, config.revision)
    raw = _read_config(folder, config.model)
    hub = parse_foreign_config(raw, config) if is_foreign(raw) else parse_hub_config(raw, config.model)
    stored = hub.dtype or hub.torch_dtype
    dtype = cast(Dtype, stored if stored in get_args(Dtype) else "float32") if config.dtype == "auto" else config.dtype
    ends = _end_tokens(folder, hub)
    spec = foreign_spec(hub, dtype, ends) if isinstance(hub, ForeignConfig) else model_spec(hub, dtype, ends)
    spec = structs.replace(spec, quantization=parse_quantization(raw.get("quantization_config"), config.model))
    if spec.foreign and config.trust_remote_code:
        find_folder(config.model, folder.name, ["*.py"])
    if config.max_seq_len and config.max_seq_len > spec.max_positions:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, but the model's context is {spec.max_positions}; lower it"
        )
    if windows := config.kv_cache_config.max_attention_window:
        if len(windows) > spec.layers:
            raise ConfigError(f"max_attention_window has {len(windows)} entries for {spec.layers} layers; shorten it")
        spec = structs.replace(spec, windows=tuple(islice(cycle(windows), spec.layers)))
    check_division(spec, config)
    drafter = _read_drafter(config, spec, folder)
    return structs.replace(spec, weight_files=_weight_files(folder, config.model, config), drafter=drafter), folder


def _read_drafter(config: EngineConfig, target: ModelSpec, target_folder: Path) -> ModelSpec | None:
    options = config.speculative_config
    if options.decoding_type == "MTP":
        drafter = mtp_spec(target, config.model)
    elif name := options.speculative_model:
        raw = _read_config(folder := find_folder(name, None), name)
        if options.decoding_type == "Eagle3":
            drafter = eagle3_spec(raw, name, target, options.eagle3_layers_to_capture)
        else:
            drafter = model_spec(parse_hub_config(raw, name), target.dtype, ())
            check_vocabulary(name, drafter.vocab_size, target, _tokens(folder), _tokens(target_folder))
        drafter = structs.replace(drafter, quantization=parse_quantization(raw.get("quantization_config"), name))
        drafter = structs.replace(drafter, weight_files=_weight_files(folder, name, config))
    else:
        return None
    return within_windows(drafter, target)


def _tokens(folder: Path) -> object:
    path = folder / "tokenizer.json"
    return _read_json(path, TokenizerFile).model.get("vocab") if path.exists() else None


def _read_json(path: Path, kind: Any) -> Any:
    try:
        # Python's reader, because transformers writes NaN and Infinity, and editors write BOMs and UTF-16.
        return msgspec.convert(json.loads(path.read_bytes()), kind, strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path} ({first_line(error)}); repair it or download it again") from None


def _read_config(folder: Path, name: str) -> dict[str, Any]:
    path = folder / "config.json"
    raw: dict[str, Any] = _read_json(path, dict[str, Any]) if path.exists() else {}
    if any(folder.glob("*.engine")) or raw.keys() & {"build_config", "builder_config", "pretrained_config"}:
        raise ConfigError(f"{name} is a compiled TensorRT engine; name the Hugging Face checkpoint it was built from")
    if not path.exists():
        raise ConfigError(f"{name} has no config.json; name a checkpoint in Hugging Face's format")
    if (folder / "hf_quant_config.json").exists():  # ModelOpt's own file outranks config.json
        raw["quantization_config"] = _read_json(folder / "hf_quant_config.json", dict[str, Any])
    return raw


def _end_tokens(folder: Path, hub: HubConfig | ForeignConfig) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    ends = _read_json(path, GenerationConfig).eos_token_id if path.exists() else None
    if ends is None:
        ends = hub.eos_token_id
    return tuple(token for token in ([ends] if isinstance(ends, int) else ends or []) if 0 <= token < hub.vocab_size)


def _weight_files(folder: Path, model: str, config: EngineConfig) -> tuple[str, ...]:
    if config.load_format == "dummy":
        return ()
    index = folder / "model.safetensors.index.json"
    names = sorted(set(_read_json(index, ShardIndex).weight_map.values())) if index.exists() else ["model.safetensors"]
    for name in names:
        if not find_file(model, folder, name):
            remedy = "download it again" if index.exists() else "only safetensors weights are read, so convert it"
            raise ConfigError(f"{model} lacks {name}; {remedy}")
    return tuple(str(folder / name) for name in names)
