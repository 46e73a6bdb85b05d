"""Finding the files of an update, and checking that they belong to the model that is being served.

Nothing here reaches the hub, unpickles, or runs code from the update's folder.
"""

import json
import os
from pathlib import Path
from typing import Any

from ...protocol.errors import ConfigError
from ...protocol.messages.config_reader import ReadConfig
from ...protocol.model_info import ModelInfo
from .gguf_files import find_gguf
from .json_files import read_json
from .quantization.reading import parse_quantization, with_quantization_config
from .reading import RawConfig
from .resolved_configs import resolve_config
from .weight_files import list_weight_files, refuse_an_adapter

CONFIG_FILE = "config.json"
# Trainers change these keys of config.json as they save it. The engine keeps what it started with.
BOOKKEEPING_KEYS = frozenset(
    {"_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
    | {"bos_token_id", "eos_token_id", "pad_token_id"}
)
RESTART = "start the engine again to serve another model"


class ServedCheckpoint:
    """What is remembered of the model's or the drafter's first checkpoint, whose folder may be deleted later."""

    def __init__(self, info: ModelInfo, is_draft_head: bool = False) -> None:
        """The config of a draft head, such as EAGLE-3's, cannot be resolved without its target's."""
        self._info = info
        self._compares_raw_keys = info.foreign or is_draft_head
        self._raw_keys: dict[str, Any] = {}
        self.loader_files: dict[str, bytes] = {}  # which transformers reads beside the weights, by name
        if self._compares_raw_keys and info.weight_files:
            folder = Path(info.weight_files[0]).parent
            self._raw_keys = read_json(folder / CONFIG_FILE)
            if info.foreign:
                self.loader_files = {
                    file.name: file.read_bytes() for file in [folder / CONFIG_FILE, *folder.glob("*.py")]
                }

    def files_of_update(self, given: str) -> list[Path]:
        path = os.path.abspath(os.path.expanduser(given))
        if not os.path.exists(path):
            raise ConfigError(f"there is no folder {given} on the engine's host")
        _refuse_special_files(Path(path))
        if gguf := find_gguf(path, None):
            self._check_format(given, is_gguf=True)
            self._check_config(RawConfig.of_gguf(given, gguf))
            return [gguf.files.folder / name for name in gguf.files.names]
        if not os.path.isdir(path):
            raise ConfigError(f"{given} is a file; name the folder that holds the checkpoint")
        self._check_format(given, is_gguf=False)
        folder = Path(path)
        refuse_an_adapter(path, folder)
        keys = (
            with_quantization_config(read_json(folder / CONFIG_FILE), folder) if (folder / CONFIG_FILE).exists() else {}
        )
        names = list_weight_files(path, folder, keys, foreign=self._info.foreign).names
        for name in names:
            if "/" in name or not name.endswith(".safetensors"):
                raise ConfigError(f"the index of {given} names {name!r}, which is not a safetensors file beside it")
            if not (folder / name).exists():
                raise ConfigError(f"{given} lacks {name}; an update is a whole model, saved as safetensors")
        if keys:
            self._check_config(RawConfig(given, folder, keys))
        return [folder / name for name in names]

    def check_takes_tensors(self) -> None:
        self._check_format("a set of named tensors", is_gguf=False)

    def _check_format(self, given: str, is_gguf: bool) -> None:
        if is_gguf != bool(self._info.gguf_types):
            ours = "a GGUF file" if self._info.gguf_types else "safetensors"
            raise ConfigError(f"the engine started from {ours}, and {given} is not that; {RESTART}")

    def _check_config(self, raw: RawConfig) -> None:
        if not raw.gguf:
            declared = parse_quantization(raw.keys.get("quantization_config"), raw.name).quantization
            if declared != self._info.quantization:
                raise ConfigError(f"{raw.name} is not quantised as the served checkpoint is; {RESTART}")
        if self._compares_raw_keys:
            # Versions of transformers write different keys, so only shared ones can be compared.
            shared = (self._raw_keys.keys() & raw.keys.keys()) - BOOKKEEPING_KEYS
            _refuse_difference(raw.name, {key: self._raw_keys[key] for key in sorted(shared)}, raw.keys)
            return
        theirs = resolve_config(ReadConfig(target=raw.file, runner="pooling" if self._info.pooling else "auto"))
        _refuse_difference(raw.name, _what_is_computed(self._info), _what_is_computed(theirs))


def _refuse_special_files(path: Path) -> None:
    """Reading a pipe or a device might never end."""
    try:
        entries = list(path.iterdir()) if path.is_dir() else [path]
        special = [entry for entry in entries if entry.exists() and not (entry.is_file() or entry.is_dir())]
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if special:
        raise ConfigError(f"{special[0]} is neither a file nor a folder; name a folder that holds only a checkpoint")


def _what_is_computed(info: ModelInfo) -> dict[str, Any]:
    keys: dict[str, Any] = json.loads(info.resolved_config or "{}")
    return {"model_type": info.family, **keys, "types of GGUF tensors": info.gguf_types}


def _refuse_difference(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for key in ours:
        if theirs.get(key) != ours[key]:
            raise ConfigError(
                f"{name} differs from the served model in {key} ({theirs.get(key)!r}, not {ours[key]!r}); {RESTART}"
            )
