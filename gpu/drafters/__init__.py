"""Drafters guess a sequence's next tokens. A wrong guess costs time, and nothing else."""

from ...protocol.config.speculation import SpeculativeConfig
from .interface import Drafter, DrafterContext, DraftModel
from .loop import ModelDrafter
from .ngram import NGramDrafter

__all__ = ["DraftModel", "Drafter", "DrafterContext", "make_drafter"]


def make_drafter(config: SpeculativeConfig, model: DraftModel | None, context: DrafterContext) -> Drafter | None:
    if not config.decoding_type:
        return None
    return ModelDrafter(model, config.most_drafts, context) if model else NGramDrafter(config, context)
