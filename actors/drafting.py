"""How many drafts each sequence is worth. Whatever this decides, the tokens stay the same."""

import math
from collections.abc import Callable

from ..protocol.config import EngineConfig
from ..protocol.lifecycle import State
from ..protocol.marks import Mark
from ..protocol.messages import Wish
from .sequence import Sequence

ROWS_PER_STEP = 12  # a step takes as long to read the weights as to compute this many rows
DRAFT_COST = {"NGram": 0.0, "MTP": 0.1, "Eagle3": 0.1, "DraftTarget": 0.35}  # of making one, in steps


class Drafting:
    def __init__(self, config: EngineConfig, mark: Callable[[Mark], None]) -> None:
        self._config, self._budget, self._mark = config.speculative_config, config.max_num_tokens, mark
        self._cost = DRAFT_COST[str(self._config.decoding_type)]

    def wishes(self, candidates: list[Sequence]) -> dict[int, Wish]:
        batch = sum(sequence.state is State.RUNNING for sequence in candidates) or len(candidates)
        if batch > (self._config.max_concurrency or batch):
            self._mark(Mark.BATCH_TOO_LARGE_TO_DRAFT)
            return {}
        most = min(self._config.most_drafts, max(self._budget // batch - 1, 1))  # so that the budget goes round
        # A row costs the whole batch 1 / (ROWS_PER_STEP + batch) of its time, which a draft's chance must make up for.
        least_chance = self._cost + (1 - self._cost) * batch / (ROWS_PER_STEP + batch)
        wishes = {}
        for sequence in candidates:
            chance = sequence.odds.chance  # that of the nth draft is its nth power
            count = most if chance**most >= least_chance else int(math.log(least_chance, chance))
            if count or sequence.proposals:
                end = sequence.known if sequence.state is State.RUNNING else len(sequence.tokens)
                wishes[sequence.id] = Wish(end, min(sequence.proposals, most), count, sequence.max_length - 1)
            else:
                self._mark(Mark.DRAFTING_PAUSED)
        return wishes
