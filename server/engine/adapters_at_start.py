"""The adapters that an engine starts with: those of its options, and the model itself if that is an adapter."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from ...protocol.adapters import ProjectionShape
from ...protocol.config.engine import EngineConfig
from ...protocol.config.lora import HIGHEST_RANK, adapter_paths
from ...protocol.errors import ConfigError
from ...protocol.gguf_header import GgufHeader
from ...protocol.model_info import ModelInfo
from ..checkpoint.adapter_files import find_adapter
from ..checkpoint.reading import read_checkpoint
from ..checkpoint.weight_files import ADAPTER_CONFIG, IsAnAdapterError
from .adapters import AdapterLibrary, Adapters, FoundAdapter

TokenizerSource = Path | GgufHeader


class AdaptersAtStart:
    """Their configs are read before the model's weights, and their tensors once the runner has described the model."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config  # in the end, it names the base model and the folder of the copies
        self._is_enabled = config.enable_lora
        self._paths = adapter_paths(config.lora_modules or (), config.lora_config.lora_dir or ())
        self._named: dict[str, FoundAdapter] = {}
        self._default: FoundAdapter | None = None
        if self._paths and not config.enable_lora:
            raise ConfigError("adapters are named, but enable_lora is false; remove one of the two")

    def read_model(self, check_tokenizer: Callable[[TokenizerSource], object]) -> tuple[ModelInfo, TokenizerSource]:
        """As `read_checkpoint`, but of the base model if the engine was given an adapter."""
        self._named = {name: find_adapter(name, path) for name, path in self._paths.items()}
        try:
            model, tokenizer_source = read_checkpoint(self.config, check_tokenizer)
        except IsAnAdapterError:
            model, tokenizer_source = self._read_base(check_tokenizer)
        if self.config.enable_lora and model.foreign:
            raise ConfigError(
                f"{model.family} runs through transformers' code, and so takes no adapters; merge an adapter into the "
                "model with PEFT's merge_and_unload(), and serve that"
            )
        return model, tokenizer_source

    def _read_base(self, check_tokenizer: Callable[[TokenizerSource], object]) -> tuple[ModelInfo, TokenizerSource]:
        given = self.config
        self._default = adapter, file = find_adapter(given.model, given.model, given.revision)
        lora = given.lora_config
        if not given.enable_lora:  # it will be the only one
            lora = structs.replace(lora, max_loras=1, max_lora_rank=min(adapter.highest_rank, HIGHEST_RANK))
        self.config = structs.replace(given, enable_lora=True, lora_config=lora)
        if (file.parent / "config.json").exists():
            return read_checkpoint(self.config, check_tokenizer, beside_an_adapter=True)

        remedy = f"serve the base model with --lora_modules name={given.model}"
        if not (base := adapter.keys.base_model_name_or_path):
            raise ConfigError(f"{ADAPTER_CONFIG} of {given.model} names no base model; {remedy}")
        self.config = structs.replace(self.config, model=base, revision=adapter.keys.revision)
        try:
            model, tokenizer_source = read_checkpoint(self.config, check_tokenizer)
        except ConfigError as error:
            raise ConfigError(f"{given.model} is an adapter for {base!r}, but {error}. Or {remedy}") from None
        # A fine-tune may bring a chat template of its own.
        return model, file.parent if (file.parent / "tokenizer.json").exists() else tokenizer_source

    def make_folder(self, stack: contextlib.AsyncExitStack) -> None:
        """For the copies. Only this user can read it, and it is deleted when the stack is closed."""
        if not self.config.enable_lora:
            return
        lora = self.config.lora_config
        parent = lora.lora_cache_dir and os.path.abspath(os.path.expanduser(lora.lora_cache_dir))
        try:
            # Not a TemporaryDirectory, which a trainer's forked child would remove as it exits.
            folder = tempfile.mkdtemp(prefix="actors-engine-lora-", dir=parent)
        except OSError as error:
            raise ConfigError(f"cannot make a folder for adapters ({error}); set lora_cache_dir") from None
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        lora = structs.replace(lora, lora_cache_dir=folder)
        self.config = structs.replace(self.config, lora_config=lora)

    def load(self, projections: tuple[ProjectionShape, ...]) -> Adapters:
        if not self.config.enable_lora:
            return Adapters()
        library = AdapterLibrary(self.config, projections)
        library.start(self._named, self._default, self._is_enabled)
        return library
