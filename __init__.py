"""An LLM inference engine that gives the same tokens, bit for bit, whatever else is going on.

The names below are the public API. Everything in the subpackages may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .protocol.errors import ConfigError, EngineError, GenerationError, RequestError, UnavailableError
from .protocol.sections import (
    CacheTransceiverConfig,
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    CudaGraphConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    KvCacheConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SchedulerConfig,
)

if TYPE_CHECKING:
    from .server.background import GenerationResult
    from .server.cluster.tickets import DisaggregatedParams
    from .server.engine import Engine
    from .server.guided import GuidedDecodingParams
    from .server.llm import LLM
    from .server.outputs import CompletionOutput, Logprob, RequestOutput
    from .server.params import SamplingParams

__all__ = [
    "LLM",
    "CacheTransceiverConfig",
    "CapacitySchedulerPolicy",
    "CompletionOutput",
    "ConfigError",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DisaggregatedParams",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "Engine",
    "EngineError",
    "GenerationError",
    "GenerationResult",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "Logprob",
    "MTPDecodingConfig",
    "NGramDecodingConfig",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SchedulerConfig",
    "UnavailableError",
]

# Imported on first use: worker processes import this package too, and need none of the server.
_IN_SERVER = {
    "DisaggregatedParams": "cluster.tickets",
    "Engine": "engine",
    "GenerationResult": "background",
    "GuidedDecodingParams": "guided",
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "params",
}


def __getattr__(name: str) -> Any:
    if name not in _IN_SERVER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".server.{_IN_SERVER[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
