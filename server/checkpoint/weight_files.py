"""Which files hold a checkpoint's weights."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from safetensors import SafetensorError, safe_open

from ...protocol.errors import ConfigError
from .hub import find_file, has_file, is_on_the_hub
from .json_files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_FILE = "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"


class IsAnAdapterError(ConfigError):
    """What was named as a checkpoint is a PEFT adapter. An engine then serves it on its base model."""


class ShardIndex(Struct):
    weight_map: dict[str, str]


class WeightFiles(NamedTuple):
    """Those of a hub model may not have been downloaded yet."""

    model: str
    folder: Path
    names: tuple[str, ...]
    tensors: frozenset[str] = frozenset()  # their names, if an index lists them

    @property
    def need_a_download(self) -> bool:
        return is_on_the_hub(self.model) and not all((self.folder / name).exists() for name in self.names)

    @property
    def passed_over(self) -> list[str]:
        """Files beside these that other programs might read as well, or instead."""
        is_served = all((self.folder / name).exists() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS[0]))
        others = (SINGLE_FILE,) if is_served else (SINGLE_FILE, ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
        return [name for name in others if self.names and name not in self.names and (self.folder / name).exists()]

    def fetch(self) -> tuple[str, ...]:
        for name in self.names:
            if not find_file(self.model, self.folder, name):
                remedy = "download it again" if self.tensors else "only safetensors weights are read, so convert it"
                raise ConfigError(f"{self.model} lacks {name}; {remedy}")
        return tuple(str(self.folder / name) for name in self.names)


def list_weight_files(
    model: str, folder: Path, raw: dict[str, Any], *, foreign: bool = False, allow_pickle: bool = False
) -> WeightFiles:
    name = _first_file(model, folder, raw, foreign, allow_pickle)
    if not name.endswith(".index.json") or not find_file(model, folder, name):
        return WeightFiles(model, folder, (name,))
    weight_map = read_json(folder / name, ShardIndex).weight_map
    return WeightFiles(model, folder, tuple(sorted(set(weight_map.values()))), frozenset(weight_map))


def _first_file(model: str, folder: Path, raw: dict[str, Any], foreign: bool, allow_pickle: bool) -> str:
    """The file that has the weights, or their index."""
    if named := raw.get("transformers_weights"):
        if (
            not isinstance(named, str)
            or "/" in named
            or not named.endswith((".safetensors", ".safetensors.index.json"))
        ):
            raise ConfigError(
                f"config.json of {model}: transformers_weights is {named!r}; name a safetensors file or index beside it"
            )
        return named
    if foreign and (folder / SINGLE_FILE).exists():  # transformers takes it even if there is an index
        return SINGLE_FILE
    if (folder / INDEX_FILE).exists():
        return INDEX_FILE
    if allow_pickle and not (folder / SINGLE_FILE).exists():
        is_cached = (folder / PICKLE_FILE).exists()
        if is_cached or (has_file(model, folder, PICKLE_FILE) and not has_file(model, folder, SINGLE_FILE)):
            return PICKLE_FILE
    if (named := _autogptq_file(raw)) and not has_file(model, folder, SINGLE_FILE) and has_file(model, folder, named):
        return named
    return SINGLE_FILE


def _autogptq_file(raw: dict[str, Any]) -> str | None:
    declared = raw.get("quantization_config")
    stem = declared.get("model_file_base_name") if isinstance(declared, dict) else None
    return f"{stem}.safetensors" if isinstance(stem, str) and stem != "model" and "/" not in stem else None


def known_tensor_names(folder: Path) -> list[str]:
    """As far as they can be told without a download."""
    if (folder / INDEX_FILE).exists():
        return list(read_json(folder / INDEX_FILE, ShardIndex).weight_map)
    try:
        with safe_open(folder / SINGLE_FILE, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError):
        return []


def refuse_an_adapter(model: str, folder: Path) -> None:
    """A configuration that was left behind by a merge, without the adapter's weights, is no adapter."""
    if not (folder / ADAPTER_CONFIG).exists():
        return
    if not (folder / "config.json").exists() or any(has_file(model, folder, name) for name in ADAPTER_WEIGHTS):
        raise IsAnAdapterError(
            f"{model} has a PEFT adapter ({ADAPTER_CONFIG}), but a whole model is needed here; merge it into its base "
            "model with PEFT's merge_and_unload() and save that to a new folder, or name the base model alone"
        )
