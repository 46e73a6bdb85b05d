"""A checkpoint's `generation_config.json`: its end tokens, and how its makers suggest that it be sampled."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, structs

from ...protocol.config.engine import EngineConfig
from ...protocol.config.options import check_options
from ...protocol.config.sampling_defaults import SamplingDefaults
from ...protocol.errors import ConfigError, shorten
from ...protocol.ignored_settings import ignored_keys
from .json_files import read_json

log = logging.getLogger("actors_engine")

FILE = "generation_config.json"


class EndTokens(Struct):
    eos_token_id: int | list[int] | None = None


class GenerationConfig(NamedTuple):
    end_tokens: int | list[int] | None
    sampling_defaults: SamplingDefaults  # those that apply, with the options
    ignored: list[str]


def read_generation_config(folder: Path, config: EngineConfig) -> GenerationConfig:
    path = folder / FILE
    if not path.exists():
        return GenerationConfig(None, config.override_generation_config, [])
    keys = read_json(path)
    suggested = {name: keys[name] for name in SamplingDefaults.__struct_fields__ if keys.get(name) is not None}
    if keys.get("do_sample") is True:
        suggested = {"temperature": 1.0} | suggested
    ignored = ignored_keys(keys, [*EndTokens.__struct_fields__, *SamplingDefaults.__struct_fields__, "do_sample"])
    return GenerationConfig(read_json(path, EndTokens).eos_token_id, _defaults(suggested, config), ignored)


def _defaults(suggested: dict[str, Any], config: EngineConfig) -> SamplingDefaults:
    overrides = config.override_generation_config
    suggested = {name: value for name, value in suggested.items() if name not in overrides.given()}
    if config.generation_config == "none":
        if notable := {name: suggested[name] for name in ignored_keys(suggested, ())}:
            log.warning(
                "%s has sampling defaults, which are not used: %s; to use them, set generation_config to auto",
                config.model,
                _listed(notable),
            )
        return overrides
    try:
        defaults = check_options(SamplingDefaults, suggested)
    except ConfigError as error:
        problem = str(error).removeprefix("option ")
        raise ConfigError(f"{FILE} of {config.model} cannot be used ({problem}); unset generation_config") from None
    if suggested:
        log.info("%s has sampling defaults, which are used: %s", config.model, _listed(suggested))
    return structs.replace(defaults, **overrides.given())


def _listed(settings: Mapping[str, Any]) -> str:
    return shorten(", ".join(f"{name} {value!r}" for name, value in settings.items()))
