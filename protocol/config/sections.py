"""TensorRT-LLM's classes for the sections of the options. What they hold is checked when the engine starts."""

from enum import Enum, auto
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar


class CapacitySchedulerPolicy(Enum):
    MAX_UTILIZATION = auto()
    GUARANTEED_NO_EVICT = auto()
    STATIC_BATCH = auto()


class ContextChunkingPolicy(Enum):
    FIRST_COME_FIRST_SERVED = auto()
    EQUAL_PROGRESS = auto()


class Section(SimpleNamespace):
    """Takes its section's options as keywords, in any spelling."""

    _IMPLIED: ClassVar[dict[str, str]] = {}

    def __init__(self, **options: Any) -> None:
        super().__init__(**self._IMPLIED | options)


class KvCacheConfig(Section):
    """`kv_cache_config`"""


class SchedulerConfig(Section):
    """`scheduler_config`"""


class CudaGraphConfig(Section):
    """`cuda_graph_config`"""


class CacheTransceiverConfig(Section):
    """`cache_transceiver_config`"""


class LoraConfig(Section):
    """`lora_config`"""


class MoeConfig(Section):
    """`moe_config`, which is ignored."""


class TorchCompileConfig(Section):
    """`torch_compile_config`, which is ignored."""


class AttentionDpConfig(Section):
    """`attention_dp_config`, which is ignored."""


class BuildConfig(Section):
    """`build_config`. Nothing is built here, but its limits on batches and lengths apply."""

    @cached_property
    def plugin_config(self) -> SimpleNamespace:
        """Scripts assign to its fields, which are ignored."""
        return SimpleNamespace()


class MTPDecodingConfig(Section):
    """`speculative_config`, to draft with the checkpoint's own MTP layer."""

    _IMPLIED = {"decoding_type": "MTP"}


class Eagle3DecodingConfig(Section):
    """`speculative_config`, to draft with an EAGLE-3 head."""

    _IMPLIED = {"decoding_type": "Eagle3"}


class NGramDecodingConfig(Section):
    """`speculative_config`, to draft from the request's own text."""

    _IMPLIED = {"decoding_type": "NGram"}


class DraftTargetDecodingConfig(Section):
    """`speculative_config`, to draft with a smaller model."""

    _IMPLIED = {"decoding_type": "DraftTarget"}


EagleDecodingConfig = Eagle3DecodingConfig
AutoDecodingConfig = NGramDecodingConfig  # the method that needs no other model
