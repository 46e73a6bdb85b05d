"""An LLM inference engine that gives the same tokens, bit for bit, whatever else is going on.

The names below are the public API. Everything in the subpackages may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .protocol.config.sections import (
    AttentionDpConfig,
    AutoDecodingConfig,
    BuildConfig,
    CacheTransceiverConfig,
    CapacitySchedulerPolicy,
    ContextChunkingPolicy,
    CudaGraphConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    KvCacheConfig,
    LoraConfig,
    MoeConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SchedulerConfig,
    TorchCompileConfig,
)
from .protocol.errors import ConfigError, EngineError, GenerationError, RequestError, UnavailableError

if TYPE_CHECKING:
    from .server.engine.adapters import LoRARequest
    from .server.engine.guided import GuidedDecodingParams, StructuredOutputsParams
    from .server.engine.logits import LogitsProcessor
    from .server.engine.params import PoolingParams, SamplingParams
    from .server.engine.tickets import DisaggregatedParams
    from .server.python.background import GenerationResult
    from .server.python.beams import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from .server.python.engine import Engine
    from .server.python.inputs import TextPrompt, TokensPrompt
    from .server.python.llm import LLM
    from .server.python.outputs import CompletionOutput, Logprob, RequestOutput
    from .server.python.pooling import PoolingOutput, PoolingRequestOutput

__all__ = [
    "LLM",
    "AttentionDpConfig",
    "AutoDecodingConfig",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "BuildConfig",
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
    "LoRARequest",
    "LogitsProcessor",
    "Logprob",
    "LoraConfig",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "SchedulerConfig",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "TorchCompileConfig",
    "UnavailableError",
]

# Imported on first use: worker processes import this package too, and need none of the server.
_IN_SERVER = {
    "BeamSearchOutput": "python.beams",
    "BeamSearchParams": "python.beams",
    "BeamSearchSequence": "python.beams",
    "DisaggregatedParams": "engine.tickets",
    "Engine": "python.engine",
    "GenerationResult": "python.background",
    "GuidedDecodingParams": "engine.guided",
    "LLM": "python.llm",
    "LoRARequest": "engine.adapters",
    "CompletionOutput": "python.outputs",
    "LogitsProcessor": "engine.logits",
    "Logprob": "python.outputs",
    "PoolingOutput": "python.pooling",
    "PoolingParams": "engine.params",
    "PoolingRequestOutput": "python.pooling",
    "RequestOutput": "python.outputs",
    "SamplingParams": "engine.params",
    "StructuredOutputsParams": "engine.guided",
    "TextPrompt": "python.inputs",
    "TokensPrompt": "python.inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _IN_SERVER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".server.{_IN_SERVER[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
