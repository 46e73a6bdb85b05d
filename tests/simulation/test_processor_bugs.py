"""The seeds with logits processors catch the bugs that their actor and the scheduler could have."""

from actors_engine.actors.processors import Processors
from actors_engine.actors.scheduler.drafting import DraftPolicy
from simulation.planting import catches_each
from simulation.seeds import Feature

PLANTED = {
    "call again for a row that is computed again": (
        *(Processors._call, "if processed.result or processed.late_at", "if processed.late_at"),
        "once for each token",
    ),
    "keep a result for the next token": (
        *(Processors._follow, "processed.result = None", "pass"),
        "differs from the plain run",
    ),
    "never release a sequence that was late": (
        *(Processors._on_returned, "self._release(processed)", "pass"),
        "did not drain",
    ),
    "give drafts to a sequence with a processor": (
        *(DraftPolicy.drafts_wanted, "if sequence.submit.processor:", "if False:"),
        "drafts for a sequence with a processor",
    ),
}

test_a_planted_bug_is_caught = catches_each(PLANTED, Feature.PROCESSORS)
