"""The options of LoRA adapters."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..errors import ConfigError
from .options import doc

HIGHEST_RANK = 1024
MAX_NAMED_ADAPTERS = 4096


class LoraOptions(Struct, kw_only=True):
    """How many adapters the engine has room for, and how large they may be."""

    max_loras: Annotated[
        int,
        Meta(ge=1, le=256),
        doc("The number of different adapters that one step can use. Requests for further adapters wait their turn."),
    ] = 4
    max_lora_rank: Annotated[int, Meta(ge=1, le=HIGHEST_RANK), doc("The highest rank that an adapter may have.")] = 64
    max_cpu_loras: Annotated[
        int,
        Meta(ge=1, le=MAX_NAMED_ADAPTERS),
        doc(
            "How many of the adapters that requests name by path are kept. Beyond that, the least recently used is "
            "dropped, and read again when it is next needed."
        ),
    ] = 32
    lora_dir: Annotated[
        list[str] | None, doc("Folders of adapters to load at the start. Each is served under its folder's name.")
    ] = None
    lora_cache_dir: Annotated[
        str | None,
        doc(
            "The folder in which the engine keeps its copies of adapters while it runs. Runners on other hosts must "
            "see it too. If unset, the system's temporary folder is used."
        ),
    ] = None


def respell_modules(given: Any) -> Any:
    """`lora_modules` as a list of `name=path`. It may also be a mapping, or hold vLLM's objects or their JSON."""
    if isinstance(given, Mapping):
        return [f"{name}={path}" for name, path in given.items()]
    if isinstance(given, str):
        given = [given]
    return list(map(_respell_module, given)) if isinstance(given, list | tuple) else given


def _respell_module(given: Any) -> Any:
    try:
        module = json.loads(given) if isinstance(given, str) and given.startswith("{") else given
        return f"{module['name']}={module['path']}" if isinstance(module, Mapping) else module
    except (ValueError, KeyError, RecursionError):
        raise ConfigError(f"option lora_modules: {given} is not a JSON object with a name and a path") from None


def adapter_paths(modules: Sequence[str], folders: Sequence[str]) -> dict[str, str]:
    """By name, from `lora_modules` and `lora_dir`. Folders that have the same name go by their whole paths."""
    pairs = []
    for module in modules:
        name, _, path = module.partition("=")
        if not name or not path:
            raise ConfigError(f"option lora_modules: write {module!r} as name=path")
        pairs.append((name, path))
    names = [Path(os.path.abspath(folder)).name for folder in folders]
    pairs += [(name if names.count(name) == 1 else folder, folder) for name, folder in zip(names, folders, strict=True)]
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ConfigError(f"two adapters are named {repeated[0]}; give each its own name in lora_modules")
    return dict(pairs)
