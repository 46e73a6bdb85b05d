"""Reading what a checkpoint says about itself. All that can be refused is refused before weights are downloaded."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from msgspec import Struct, structs

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError
from ...protocol.model import Dtype, ModelSpec
from ...protocol.parallel import check_division
from .drafter_config import check_vocabulary, mtp_spec, within_windows
from .eagle_config import eagle3_spec
from .foreign_config import ForeignConfig, check_before_download, foreign_spec, is_foreign, parse_foreign_config
from .hub import MODEL_FILES, MORE_TEMPLATES, OTHER_TOOLS_FILES, TOKENIZER_FILES, find_folder
from .hub_config import HubConfig, model_spec, parse_hub_config
from .ignored_settings import ignored_in_config, ignored_in_foreign_config, log_ignored, unheeded
from .json_files import read_json
from .quantization_config import ignored_in_quantization, parse_quantization
from .weight_files import WeightFiles, list_weight_files, refuse_an_adapter

OWN_CODE = "*.py", "*.json"  # which may read any small file beside it


class GenerationConfig(Struct):
    eos_token_id: int | list[int] | None = None


class TokenizerFile(Struct):
    model: dict[str, Any]


class Checkpoint(NamedTuple):
    """A model or a drafter, as far as its small files tell."""

    spec: ModelSpec
    files: WeightFiles
    ignored: dict[str, list[str]]  # keys, by where they stand

    def fetch(self) -> ModelSpec:
        spec = structs.replace(self.spec, weight_files=self.files.fetch())
        log_ignored(self.files.model, self.ignored | {"its folder": self.files.passed_over})
        return spec


def read_checkpoint(
    config: EngineConfig, check_tokenizer: Callable[[Path], object] = lambda folder: None
) -> tuple[ModelSpec, Path]:
    """`check_tokenizer` gets the model's folder if weights must be downloaded, and may raise to prevent that."""
    config.speculative_config.check()
    model = _read_model(config)
    folder = model.files.folder
    drafter = _read_drafter(config, model)
    if model.files.need_a_download or (drafter and drafter.files.need_a_download):
        check_tokenizer(folder)
        if model.spec.foreign:
            check_before_download(folder, model.spec, config)

    draft_spec = None
    if drafter:
        draft_spec = drafter.fetch()
    elif config.speculative_config.decoding_type == "MTP":
        not_yet_here = model.files.tensors if model.files.need_a_download else ()
        draft_spec = mtp_spec(model.spec, config.model, not_yet_here)
    return structs.replace(model.fetch(), drafter=draft_spec and within_windows(draft_spec, model.spec)), folder


def read_spec(config: EngineConfig) -> ModelSpec:
    """The model's shapes, dtype and quantisation. Neither its weights nor its tokenizer need exist."""
    name = config.model
    raw = _read_config(find_folder(name, config.revision, ["config.json"], OTHER_TOOLS_FILES), name)
    if is_foreign(raw):
        raise ConfigError(f"{name} runs through transformers' code, so its config does not tell its shapes; omit MODEL")
    hub = parse_hub_config(raw, name)
    spec = _with_options(model_spec(hub, _dtype(hub, config), ()), config)
    return structs.replace(spec, quantization=parse_quantization(raw.get("quantization_config"), name))


def _read_model(config: EngineConfig) -> Checkpoint:
    name = config.model
    if config.tokenizer:
        to_compare = ["tokenizer.json"] if config.speculative_config.decoding_type == "DraftTarget" else []
        folder = find_folder(name, config.revision, MODEL_FILES, [*OTHER_TOOLS_FILES, *to_compare])
    else:
        needed = [*MODEL_FILES, *TOKENIZER_FILES]
        folder = find_folder(name, config.revision, needed, [*OTHER_TOOLS_FILES, *MORE_TEMPLATES])
    if config.load_format != "dummy":
        refuse_an_adapter(name, folder)
    raw = _read_config(folder, name)
    hub = parse_foreign_config(raw, config) if is_foreign(raw) else parse_hub_config(raw, name)
    dtype = _dtype(hub, config)
    end_tokens, unused_defaults = _read_generation_config(folder, hub)
    if isinstance(hub, ForeignConfig):
        spec = foreign_spec(hub, dtype, end_tokens)
        ignored = ignored_in_foreign_config(raw)
        if config.trust_remote_code:
            find_folder(name, folder.name, ["config.json"], OWN_CODE)
    else:
        spec = model_spec(hub, dtype, end_tokens)
        ignored = ignored_in_config(raw, hub, spec)
    model = _checkpoint(name, folder, raw, _with_options(spec, config), ignored, config)
    return model._replace(ignored=model.ignored | {"generation_config.json": unused_defaults})


def _dtype(hub: HubConfig | ForeignConfig, config: EngineConfig) -> Dtype:
    stored = hub.dtype or hub.torch_dtype
    return cast(Dtype, stored if stored in get_args(Dtype) else "float32") if config.dtype == "auto" else config.dtype


def _with_options(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    if config.max_seq_len and config.max_seq_len > spec.max_positions:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, but the model's context is {spec.max_positions}; lower it"
        )
    if windows := config.kv_cache_config.max_attention_window:
        if len(windows) > spec.layers:
            raise ConfigError(f"max_attention_window has {len(windows)} entries for {spec.layers} layers; shorten it")
        spec = structs.replace(spec, windows=tuple(islice(cycle(windows), spec.layers)))
    check_division(spec, config)
    return spec


def _read_drafter(config: EngineConfig, target: Checkpoint) -> Checkpoint | None:
    """One that has a checkpoint of its own."""
    options = config.speculative_config
    if not (name := options.speculative_model):
        return None
    folder = find_folder(name, None, MODEL_FILES, [*OTHER_TOOLS_FILES, "tokenizer.json"])
    raw = _read_config(folder, name)
    if options.decoding_type == "Eagle3":
        spec, ignored = eagle3_spec(raw, name, target.spec, options.eagle3_layers_to_capture)
        check_vocabulary(name, spec.vocab_size, target.spec)
    else:
        hub = parse_hub_config(raw, name)
        spec = model_spec(hub, target.spec.dtype, ())
        ignored = ignored_in_config(raw, hub, spec)
        check_vocabulary(name, spec.vocab_size, target.spec, _tokens(folder), _tokens(target.files.folder))
    return _checkpoint(name, folder, raw, spec, ignored, config)


def _checkpoint(
    name: str, folder: Path, raw: dict[str, Any], spec: ModelSpec, ignored: list[str], config: EngineConfig
) -> Checkpoint:
    declared = raw.get("quantization_config")
    spec = structs.replace(spec, quantization=parse_quantization(declared, name))
    if config.load_format == "dummy":
        files = WeightFiles(name, folder, ())
    else:
        files = list_weight_files(name, folder, raw, foreign=spec.foreign, allow_pickle=bool(spec.eagle))
    return Checkpoint(spec, files, {"config.json": ignored, "its quantisation": ignored_in_quantization(declared)})


def _tokens(folder: Path) -> object:
    path = folder / "tokenizer.json"
    return read_json(path, TokenizerFile).model.get("vocab") if path.exists() else None


def _read_config(folder: Path, name: str) -> dict[str, Any]:
    path = folder / "config.json"
    raw: dict[str, Any] = read_json(path) if path.exists() else {}
    if any(folder.glob("*.engine")) or raw.keys() & {"build_config", "builder_config", "pretrained_config"}:
        raise ConfigError(f"{name} is a compiled TensorRT engine; name the Hugging Face checkpoint it was built from")
    if not path.exists():
        refuse_an_adapter(name, folder)
        raise ConfigError(f"{name} has no config.json; name a checkpoint in Hugging Face's format")
    if (folder / "hf_quant_config.json").exists():  # ModelOpt's own file outranks config.json
        raw["quantization_config"] = read_json(folder / "hf_quant_config.json")
    return raw


def _read_generation_config(folder: Path, hub: HubConfig | ForeignConfig) -> tuple[tuple[int, ...], list[str]]:
    """Returns the end tokens, and the keys that are ignored."""
    path = folder / "generation_config.json"
    ends = None
    ignored = []
    if path.exists():
        ends = read_json(path, GenerationConfig).eos_token_id
        ignored = unheeded(read_json(path), GenerationConfig.__struct_fields__)
    if ends is None:
        ends = hub.eos_token_id
    listed = [ends] if isinstance(ends, int) else ends or []
    return tuple(token for token in listed if 0 <= token < hub.vocab_size), ignored
