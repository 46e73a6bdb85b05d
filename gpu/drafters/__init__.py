"""Drafters guess a sequence's next tokens. A wrong guess costs time, and nothing else."""

from ...protocol.config.speculation import SpeculativeConfig
from .interface import Bench, Drafter, DraftModel
from .loop import ModelDrafter
from .ngram import NGramDrafter

__all__ = ["Bench", "DraftModel", "Drafter", "make_drafter"]


def make_drafter(config: SpeculativeConfig, model: DraftModel | None, bench: Bench) -> Drafter | None:
    if not config.decoding_type:
        return None
    return ModelDrafter(model, config.most_drafts, bench) if model else NGramDrafter(config, bench)
