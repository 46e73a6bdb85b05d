"""The logits from which the engine's drafter chooses."""

from typing import NamedTuple

import torch

from actors_engine.gpu.drafters.loop import ModelDrafter


class Drafted(NamedTuple):
    sequence: int
    known: list[int]  # the tokens before the drafts
    drafts: tuple[int, ...]
    logits: torch.Tensor  # a row for each draft


def watch_drafts(monkeypatch):
    """Returns a list that fills as the engine drafts. Run one sequence at a time."""
    made = []
    seen = []
    launch = ModelDrafter.launch
    collect = ModelDrafter.collect

    def watched_launch(self, *arguments):
        def replay(*sizes):
            type(self._draft_passes).replay(self._draft_passes, *sizes)
            made.append(self._draft_buffers("logits", 1, self._context.vocab_size)[0].clone())

        made.clear()
        self._draft_passes.replay = replay
        launch(self, *arguments)

    def watched_collect(self, run, sequence, tokens):
        if (drafts := collect(self, run, sequence, tokens)) and sequence.slot.join.sequence >= 0:
            known = self._context.state.tokens[sequence.slot.index, : sequence.slot.length].tolist()
            seen.append(Drafted(sequence.slot.join.sequence, known, drafts, torch.stack(made)))
        return drafts

    monkeypatch.setattr(ModelDrafter, "launch", watched_launch)
    monkeypatch.setattr(ModelDrafter, "collect", watched_collect)
    return seen
