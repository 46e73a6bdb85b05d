"""How many drafts each sequence is worth. Whatever this decides, the tokens stay the same."""

import math
from collections.abc import Callable

from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import DraftsWanted, RunnerUp
from .sequence import Sequence

# A step takes as long to read the weights as to compute this many rows.
CPU_ROWS = 12
GPU_ROWS = 128
DRAFT_COST = {"NGram": 0.0, "MTP": 0.1, "Eagle3": 0.1, "DraftTarget": 0.35}  # of making one, in steps


class DraftPolicy:
    def __init__(self, config: EngineConfig, mark: Callable[[Mark], None]) -> None:
        self._config = config.speculative_config
        self._mark = mark
        self._cost = DRAFT_COST[str(self._config.decoding_type)]
        self._rows_per_step = CPU_ROWS

    def adapt_to(self, runner: RunnerUp) -> None:
        self._rows_per_step = GPU_ROWS if runner.on_gpu else CPU_ROWS

    def drafts_wanted(self, candidates: list[Sequence], budget: int) -> dict[int, DraftsWanted]:
        batch = sum(sequence.is_running for sequence in candidates) or len(candidates)
        if batch > (self._config.max_concurrency or batch):
            self._mark(Mark.BATCH_TOO_LARGE_TO_DRAFT)
            return {}
        most = min(self._config.most_drafts, max(budget // batch - 1, 1))  # so that the budget goes round
        # A row costs the whole batch 1 / (rows_per_step + batch) of its time, which a draft's chance must make up for.
        least_chance = self._cost + (1 - self._cost) * batch / (self._rows_per_step + batch)
        wanted = {}
        for sequence in candidates:
            assert sequence.drafts
            if sequence.submit.processor:  # it would be called for drafts that are then rejected
                continue
            ready = sequence.drafts.proposals
            chance = sequence.drafts.chance  # the nth draft's is its nth power
            count = most if chance**most >= least_chance else int(math.log(least_chance, chance))
            if count or ready:
                end = sequence.known if sequence.is_running else len(sequence.prefill)
                wanted[sequence.id] = DraftsWanted(end, min(ready, most), count, sequence.max_length - 1)
            else:
                self._mark(Mark.DRAFTING_PAUSED)
        return wanted
