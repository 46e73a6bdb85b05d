"""Reading what a checkpoint says about itself. All that can be refused is refused before weights are downloaded."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, structs

from ...protocol.config.engine import EngineConfig
from ...protocol.config.pooling import fit_to_pooling
from ...protocol.errors import ConfigError
from ...protocol.gguf_header import GgufHeader
from ...protocol.messages.config_reader import ModelConfigFile, ReadConfig
from ...protocol.model_info import ModelInfo
from ...protocol.parallel import check_division
from .drafter_config import check_stored_with_target, check_vocabulary, within_windows
from .generation_config import read_generation_config
from .gguf_files import GgufModel, find_gguf, find_untagged_gguf
from .gguf_metadata import config_json, ignored_outside_the_config
from .gguf_tokenizer import TokenType, end_tokens, read_tokens
from .hub import MODEL_FILES, MORE_TEMPLATES, OTHER_TOOLS_FILES, TOKENIZER_FILES, find_folder, is_on_the_hub
from .image_processor import (
    PROCESSOR_FILES,
    processor_overrides,
    processor_settings,
    why_images_are_off,
    with_image_options,
)
from .json_files import read_json
from .quantization.reading import parse_quantization, with_quantization_config
from .resolved_configs import REMOTE_CODE, resolve_config
from .sentence_transformers import MODULES_FILE, describe_pooling
from .tiktoken_tokenizer import VOCABULARY_FILE
from .weight_files import WeightFiles, list_weight_files, refuse_an_adapter

log = logging.getLogger("actors_engine")

MAX_NAMED = 24  # ignored keys of each file


class TokenizerFile(Struct):
    model: dict[str, Any]


class RawConfig(NamedTuple):
    """A model's or a drafter's config.json, as it was found."""

    name: str
    folder: Path
    keys: dict[str, Any]
    gguf: GgufModel | None = None  # it has no config.json then

    @classmethod
    def of_gguf(cls, name: str, gguf: GgufModel) -> "RawConfig":
        return cls(name, gguf.files.folder, {}, gguf)

    @property
    def tokenizer_source(self) -> Path | GgufHeader:
        return self.gguf.header if self.gguf else self.folder

    @property
    def file(self) -> ModelConfigFile:
        if self.gguf:
            return ModelConfigFile(self.name, str(self.folder), config_json(self.gguf.header), is_gguf=True)
        return ModelConfigFile(self.name, str(self.folder), json.dumps(self.keys))


class Checkpoint(NamedTuple):
    """A model or a drafter, as far as its small files tell."""

    info: ModelInfo
    files: WeightFiles
    ignored: dict[str, list[str]]  # keys, by where they stand

    def fetch(self) -> ModelInfo:
        info = structs.replace(self.info, weight_files=self.files.fetch())
        ignored = self.ignored | {"its folder": [] if info.gguf_types else self.files.passed_over}
        if places := [f"{_listed(keys)} in {place}" for place, keys in ignored.items() if keys]:
            log.warning("%s has settings that are ignored: %s", self.files.model, "; ".join(places))
        return info


def read_checkpoint(
    config: EngineConfig,
    check_tokenizer: Callable[[Path | GgufHeader], object] = lambda source: None,
    *,
    beside_an_adapter: bool = False,
) -> tuple[ModelInfo, Path | GgufHeader]:
    """Also returns what has the model's tokenizer.

    `check_tokenizer` gets that if weights must be downloaded, and may raise to prevent the download.
    A folder with a PEFT adapter is refused, unless the caller knows of that and applies it.
    """
    config.speculative_config.check()
    raw_target = _find_target(config, beside_an_adapter)
    raw_drafter = _find_drafter(config)
    resolved = resolve_config(_request(config, raw_target, raw_drafter))
    target = _target_checkpoint(resolved, raw_target, config)

    draft_info = resolved.drafter
    drafter = None
    if draft_info and raw_drafter:
        drafter = _drafter_checkpoint(draft_info, raw_drafter, target, raw_target, config)
    elif draft_info:
        check_stored_with_target(draft_info, target.files)
    if target.files.need_a_download or (drafter and drafter.files.need_a_download):
        check_tokenizer(raw_target.tokenizer_source)

    if drafter:
        draft_info = drafter.fetch()
    if draft_info:
        draft_info = within_windows(structs.replace(draft_info, dtype=target.info.dtype), target.info)
    return structs.replace(target.fetch(), drafter=draft_info), raw_target.tokenizer_source


def read_config_only(config: EngineConfig) -> ModelInfo:
    """The model's shapes, dtype and quantisation. Neither its weights nor its tokenizer need exist."""
    name = config.model
    raw = _find_config(name, config.revision, ["config.json"], OTHER_TOOLS_FILES)
    info = resolve_config(ReadConfig(target=raw.file))
    if info.foreign:
        raise ConfigError(f"{name} runs through transformers' code, so its config does not tell its shapes; omit MODEL")
    quantization = parse_quantization(raw.keys.get("quantization_config"), name).quantization
    return structs.replace(_with_options(info, config), quantization=quantization)


def _find_target(config: EngineConfig, beside_an_adapter: bool) -> RawConfig:
    name = config.model
    if config.tokenizer:
        to_compare = ["tokenizer.json"] if config.speculative_config.decoding_type == "DraftTarget" else []
        raw = _find_config(name, config.revision, MODEL_FILES, [*OTHER_TOOLS_FILES, MODULES_FILE, *to_compare])
    else:
        needed = [*MODEL_FILES, *TOKENIZER_FILES]
        raw = _find_config(name, config.revision, needed, [*OTHER_TOOLS_FILES, MODULES_FILE, *MORE_TEMPLATES])
    if config.load_format != "dummy" and not raw.gguf and not beside_an_adapter:
        refuse_an_adapter(name, raw.folder)
    if _wants_images(config, raw):
        find_folder(name, raw.folder.name, ["config.json"], PROCESSOR_FILES)
    if config.trust_remote_code and raw.keys.get("auto_map"):
        find_folder(name, raw.folder.name, ["config.json"], REMOTE_CODE)
    return raw


def _wants_images(config: EngineConfig, raw: RawConfig) -> bool:
    return "vision_config" in raw.keys and not why_images_are_off(config)


def _find_drafter(config: EngineConfig) -> RawConfig | None:
    """None unless the drafter has a checkpoint to itself."""
    if not (name := config.speculative_config.speculative_model):
        return None
    return _find_config(name, None, MODEL_FILES, [*OTHER_TOOLS_FILES, "tokenizer.json"])


def _find_config(name: str, revision: str | None, needed: Sequence[str], wanted: Sequence[str]) -> RawConfig:
    if gguf := find_gguf(name, revision):
        return RawConfig.of_gguf(name, gguf)
    folder = find_folder(name, revision, needed, wanted)
    # A repository of GGUF files may have a config.json too. The hub is asked only if something else is missing.
    essential = {"config.json", "tokenizer.json"}.intersection(needed)
    if (folder / VOCABULARY_FILE).exists():
        essential.discard("tokenizer.json")
    is_incomplete = is_on_the_hub(name) and not all((folder / file).exists() for file in essential)
    if is_incomplete and (gguf := find_untagged_gguf(name, folder.name)):
        return RawConfig.of_gguf(name, gguf)
    return _read_config(name, folder)


def _read_config(name: str, folder: Path) -> RawConfig:
    path = folder / "config.json"
    keys: dict[str, Any] = read_json(path) if path.exists() else {}
    if any(folder.glob("*.engine")) or keys.keys() & {"build_config", "builder_config", "pretrained_config"}:
        raise ConfigError(f"{name} is a compiled TensorRT engine; name the Hugging Face checkpoint it was built from")
    if not path.exists():
        refuse_an_adapter(name, folder)
        raise ConfigError(f"{name} has no config.json; name a checkpoint in Hugging Face's format")
    return RawConfig(name, folder, with_quantization_config(keys, folder))


def _request(config: EngineConfig, target: RawConfig, drafter: RawConfig | None) -> ReadConfig:
    speculation = config.speculative_config
    has_modules = not target.gguf and (target.folder / MODULES_FILE).exists()
    return ReadConfig(
        target=target.file,
        drafter=drafter.file if drafter else None,
        decoding_type=None if speculation.decoding_type == "NGram" else speculation.decoding_type,
        eagle3_layers_to_capture=tuple(speculation.eagle3_layers_to_capture or ()),
        runner="pooling" if config.runner == "auto" and has_modules else config.runner,
        dummy_weights=config.load_format == "dummy",
        trust_remote_code=config.trust_remote_code,
        image_processor=processor_settings(target.folder) if _wants_images(config, target) else None,
        image_processor_overrides=processor_overrides(config),
    )


def _target_checkpoint(info: ModelInfo, raw: RawConfig, config: EngineConfig) -> Checkpoint:
    if info.pooling:
        return _pooling_checkpoint(info, raw, config)
    if info.foreign:
        log.warning(
            "%s runs through transformers' code on our paged attention. Batching, block reuse, grammars and recovery "
            "work as ever; steps are slower, and the same bits in every batch are not promised",
            info.family,
        )
    ignored: list[str] = []
    if raw.gguf:
        info = _with_end_tokens(info, end_tokens(raw.gguf.header))
        defaults = config.override_generation_config
    else:
        ends, defaults, ignored = read_generation_config(raw.folder, config)
        info = _with_end_tokens(info, ends)
    info = structs.replace(info, sampling_defaults=defaults)
    checkpoint = _checkpoint(with_image_options(_with_options(info, config), config), raw, config)
    return checkpoint._replace(ignored=checkpoint.ignored | {"generation_config.json": ignored})


def _pooling_checkpoint(info: ModelInfo, raw: RawConfig, config: EngineConfig) -> Checkpoint:
    """Its files may ask for shorter inputs than its context holds. The option max_seq_len outranks them."""
    described = describe_pooling(raw.name, raw.folder, info)
    info = structs.replace(info, pooling=described.pooling)
    fit_to_pooling(config, info)  # which refuses some options
    info = structs.replace(_with_options(info, config), max_positions=config.max_seq_len or described.longest_input)
    info, files, ignored = _checkpoint(info, raw, config)
    if files.names:
        files = files._replace(names=(*files.names, *described.weight_files))
    return Checkpoint(info, files, ignored | described.ignored)


def _with_end_tokens(info: ModelInfo, given: int | list[int] | None) -> ModelInfo:
    if given is None:
        return info
    tokens = [given] if isinstance(given, int) else given
    return structs.replace(info, end_tokens=tuple(token for token in tokens if 0 <= token < info.vocab_size))


def _with_options(info: ModelInfo, config: EngineConfig) -> ModelInfo:
    if config.dtype != "auto":
        info = structs.replace(info, dtype=config.dtype)
    if config.max_seq_len and config.max_seq_len > info.max_positions:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, but the model's context is {info.max_positions}; lower it"
        )
    if windows := config.kv_cache_config.max_attention_window:
        if len(windows) > info.layers:
            raise ConfigError(f"max_attention_window has {len(windows)} entries for {info.layers} layers; shorten it")
        info = info.with_windows(windows)
    check_division(info, config)
    return info


def _drafter_checkpoint(
    info: ModelInfo, raw: RawConfig, target: Checkpoint, raw_target: RawConfig, config: EngineConfig
) -> Checkpoint:
    if config.speculative_config.decoding_type == "Eagle3":
        check_vocabulary(raw.name, info, target.info)
        return _checkpoint(info, raw, config, allow_pickle=True)
    if bool(raw.gguf) == bool(raw_target.gguf):
        check_vocabulary(raw.name, info, target.info, _tokens(raw), _tokens(raw_target))
    else:  # the two formats spell some tokens differently
        check_vocabulary(raw.name, info, target.info)
    return _checkpoint(info, raw, config)


def _checkpoint(info: ModelInfo, raw: RawConfig, config: EngineConfig, allow_pickle: bool = False) -> Checkpoint:
    if raw.gguf:
        files = raw.gguf.files._replace(names=()) if config.load_format == "dummy" else raw.gguf.files
        return Checkpoint(
            info, files, {"its header": [*info.ignored_keys, *ignored_outside_the_config(raw.gguf.header)]}
        )
    declared = parse_quantization(raw.keys.get("quantization_config"), raw.name)
    info = structs.replace(info, quantization=declared.quantization)
    if config.load_format == "dummy":
        files = WeightFiles(raw.name, raw.folder, ())
    else:
        files = list_weight_files(raw.name, raw.folder, raw.keys, foreign=info.foreign, allow_pickle=allow_pickle)
    ignored = {"config.json": list(info.ignored_keys), "its quantisation": declared.ignored_keys}
    return Checkpoint(info, files, ignored)


def _tokens(raw: RawConfig) -> object:
    if raw.gguf:
        return [token.text for token in read_tokens(raw.gguf.header) if token.type == TokenType.NORMAL]
    path = raw.folder / "tokenizer.json"
    return read_json(path, TokenizerFile).model.get("vocab") if path.exists() else None


def _listed(keys: list[str]) -> str:
    unnamed = len(keys) - MAX_NAMED
    return ", ".join(keys[:MAX_NAMED]) + (f" and {unnamed} more" if unnamed > 0 else "")
