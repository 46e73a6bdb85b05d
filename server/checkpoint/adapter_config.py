"""What PEFT's adapter_config.json says. Each key is honoured, refused by name, or reported as ignored."""

import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import regex
from msgspec import Meta, Struct

from ...protocol.errors import ConfigError, shorten
from .json_files import read_json
from .weight_files import ADAPTER_CONFIG

MAX_CONFIG_BYTES = 2**20
MAX_PATTERN_LENGTH = 1024
MATCHING_SECONDS = 10.0  # for all the patterns of one adapter
MERGE = "merge it into its base model with PEFT's merge_and_unload(), and serve that"

Rank = Annotated[int, Meta(ge=1, le=2**31)]
Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]
Pattern = Annotated[str, Meta(max_length=MAX_PATTERN_LENGTH)]

# If one of these is set, the adapter is more than the product of two factors for each matrix.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal factors",
    "lora_bias": "biases of its own",
    "modules_to_save": "whole modules of its own",
    "trainable_token_indices": "embeddings of its own",
    "target_parameters": "factors for parameters that are not linear layers",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
    "megatron_config": "Megatron's layers",
}
# Other initialisations, such as PiSSA, OLoRA and LoftQ, also change the weights of the base model.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica")
# fmt: off
WITHOUT_EFFECT = {
    # They chose the matrices to adapt. The adapter's tensors show which those are.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying",
    # They matter only in training, or only beside a key that is refused.
    "lora_dropout", "inference_mode", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config",
    "velora_config", "monteclora_config", "qalora_group_size", "megatron_core", "runtime_config",
    # They tell what wrote the adapter. PEFT itself overrides fan_in_fan_out for a linear layer.
    "peft_version", "task_type", "auto_mapping", "fan_in_fan_out",
}
# fmt: on


class LoraKeys(Struct):
    """The keys that are read, with PEFT's defaults."""

    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[Pattern, Rank] = {}
    alpha_pattern: dict[Pattern, Alpha] = {}
    bias: str = "none"
    init_lora_weights: bool | str = True


class RankAndScale(NamedTuple):
    rank: int
    scale: float


class AdapterConfig:
    def __init__(self, name: str, folder: Path) -> None:
        """`name` is what errors call the adapter."""
        self.name = name
        path = folder / ADAPTER_CONFIG
        if not path.is_file():
            raise ConfigError(f"the adapter {name} has no {ADAPTER_CONFIG}; name a folder that PEFT has saved")
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise self._refusal(f"the file has more than {MAX_CONFIG_BYTES} bytes")
        given = {key: value for key, value in read_json(path).items() if value is not None}
        if given.get("peft_type", "LORA") != "LORA":
            raise self._refusal(f"peft_type is {given['peft_type']!r}, but only LORA is supported")
        try:
            self.keys = msgspec.convert(given, LoraKeys)
        except msgspec.ValidationError as error:
            raise self._refusal(f"{error}; correct it") from None
        self._refuse_other_kinds(given)
        known = {*LoraKeys.__struct_fields__, *UNSUPPORTED, *WITHOUT_EFFECT}
        self.ignored_keys = [key for key, value in given.items() if value and key not in known]

    def _refuse_other_kinds(self, given: Mapping[str, Any]) -> None:
        for key, kind in UNSUPPORTED.items():
            if given.get(key):
                raise self._refusal(f"{key} is set, and an adapter with {kind} is not supported; {MERGE}")
        if self.keys.bias != "none":
            raise self._refusal(f"bias is {self.keys.bias!r}, and trained biases are not supported; {MERGE}")
        if self.keys.init_lora_weights not in PLAIN_INITIALISATIONS:
            raise self._refusal(
                f"init_lora_weights is {self.keys.init_lora_weights!r}, which changes the base model too; save the "
                f"adapter with PEFT's path_initial_model_for_weight_conversion, or {MERGE}"
            )

    @property
    def highest_rank(self) -> int:
        return max([self.keys.r, *self.keys.rank_pattern.values()])

    def ranks_and_scales(self, modules: Iterable[str]) -> dict[str, RankAndScale]:
        """For modules as PEFT names them. Of a pattern's keys, the first that matches the end of a name counts."""
        keys = self.keys
        patterns = {key: self._compile(key) for key in (*keys.rank_pattern, *keys.alpha_pattern)}
        deadline = time.monotonic() + MATCHING_SECONDS

        def look_up(values: Mapping[str, Any], module: str, default: Any) -> Any:
            for key, value in values.items():
                if (seconds := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                if patterns[key].match(module, concurrent=True, timeout=seconds):
                    return value
            return default

        found = {}
        try:
            for module in modules:
                rank = look_up(keys.rank_pattern, module, keys.r)
                alpha = look_up(keys.alpha_pattern, module, keys.lora_alpha)
                found[module] = RankAndScale(rank, alpha / (math.sqrt(rank) if keys.use_rslora else rank))
        except TimeoutError:
            raise self._refusal("rank_pattern and alpha_pattern take too long to match; simplify them") from None
        return found

    def _compile(self, key: str) -> Any:
        if regex.search(r"[})]\{|\{\d{3}", key):  # a count is compiled into so many copies
            raise self._refusal(f"the pattern {key!r} has a large or nested count of repeats; simplify it")
        try:
            return regex.compile(rf"(.*\.)?({key})$")
        except (regex.error, RecursionError) as error:
            raise self._refusal(f"the pattern {key!r} is not a regular expression ({error}); correct it") from None

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(shorten(f"{ADAPTER_CONFIG} of the adapter {self.name}: {problem}"))
