"""The limits of a request that depend on how the engine was started."""

from dataclasses import dataclass

from ...protocol.config.engine import EngineConfig
from ...protocol.layout import KvLayout


@dataclass(frozen=True)
class Limits:
    max_seq_len: int
    max_prompt: int  # without chunking, what one step computes
    capacity: int  # in open sequences
    max_logprobs: int
    max_beam_width: int
    set_by_cache: bool = False  # `max_seq_len` is all that the cache holds

    @classmethod
    def of_engine(cls, config: EngineConfig, layout: KvLayout) -> "Limits":
        max_prompt = layout.max_seq_len if config.enable_chunked_prefill else layout.tokens_per_step
        return cls(
            layout.max_seq_len,
            max_prompt,
            config.max_open_sequences,
            config.max_logprobs,
            config.max_beam_width,
            not config.max_seq_len,
        )
