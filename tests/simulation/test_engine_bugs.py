"""Bugs in the scheduler, the cache, the workers and the router, which the seeds must catch."""

from dataclasses import replace

import pytest

from actors_engine.actors.cache.index import PrefixHit
from actors_engine.actors.cache.leases import Leases
from actors_engine.actors.cache.manager import CacheManager
from actors_engine.actors.cache.snapshots import RecurrentTable, SnapshotIndex
from actors_engine.actors.cache.table import BlockTable
from actors_engine.actors.clients import Stream
from actors_engine.actors.cluster.router import Router
from actors_engine.actors.grammar.guide import Guide
from actors_engine.actors.grammar.matcher import Matchers
from actors_engine.actors.output.output import Output
from actors_engine.actors.scheduler.scheduler import Scheduler
from actors_engine.actors.scheduler.sequence import Sequence
from actors_engine.actors.scheduler.suspects import Suspects
from actors_engine.actors.workers.ranks.group import RankGroup
from actors_engine.actors.workers.supervisor import Supervisor
from actors_engine.gpu.step.walks import StatePositions
from actors_engine.protocol.cache_kinds import Window
from actors_engine.protocol.config.router import RouterConfig
from actors_engine.protocol.messages import Grant
from simulation.planting import catches_each, plant
from simulation.scenario import LONG_TIMEOUT_MS, Fault, plain_scenario
from simulation.seeds import Feature, run
from simulation.test_policies import client

# A method, a piece of its source, what to put there instead (for some, twice over), and the complaint that must follow.
PLANTED = {
    "free blocks under a step in flight": (
        CacheManager._release,
        "table.drop()",
        "table.holders = 1; table.drop()",
        "references are not its holders",
    ),
    "end twice": (
        Scheduler._accept,
        "self._end(sequence, ending, delta.cut(count))",
        "self._end(sequence, ending, delta.cut(count)); self._emit(sequence, m.Delta(sequence.id, ending=ending))",
        "went on after its ending",
    ),
    "drop the abort of a waiting sequence": (
        Scheduler.receive,
        "Abort() if message.sequence in self.sequences:",
        "Abort() if any(message.sequence == s.id for s in self.running):",
        "an abort was dropped",
    ),
    "never send an abort": (Stream.abort, "if not self._aborted:", "if False:", "came late"),
    "keep the blocks of one that ended while on offer": (
        Scheduler._end,
        "self.send(Address.CACHE, m.Release(sequence.id))",
        "before is State.RUNNING and self.send(Address.CACHE, m.Release(sequence.id))",
        "did not drain|blocks are still held",
    ),
    "forget generated tokens on a restart": (
        Sequence.rewind,
        ".followed_by(self.generated)",
        "",
        Sequence.join,
        "tuple(self.generated)",
        "()",
        "differs from the plain run",
    ),
    "slide a window under a step in flight": (
        BlockTable.free_unneeded,
        "self.committed",
        "self.reserved",
        "a read of a free block|a write to a free block|differs from the plain run|deque index out of range",
    ),
    "blame a crowd for a runner's death": (
        Suspects.accuse,
        "if was_alone:\n            sequence.runner_failures += 1",
        "sequence.runner_failures = MAX_RUNNER_FAILURES",
        "an innocent request",
    ),
    "take a slow step for a stall": (
        Supervisor._on_runner_message,
        "    self._restart_timers()",
        "    isinstance(message, m.Heartbeat) or self._restart_timers()",
        "a healthy runner was killed",
    ),
    "publish before the write": (
        BlockTable.publish,
        "while (end := len(self.path) * size) <= self.committed:",
        "while (end := len(self.path) * size) <= min(self.reserved, len(self.tokens)):",
        "a write to a published position",
    ),
    "let a hit ignore a window": (
        PrefixHit.blocks,
        "assert block\n            yield index, block",
        "if block: yield index, block",
        Window.longest_match,
        "if gap is None:",
        "if True:",
        "KeyError|IndexError|differs from the plain run",
    ),
    "forget to copy a partial block": (
        CacheManager._open_table,
        "copies.append(m.PageCopy(block.pages, target.pages))",
        "pass",
        "differs from the plain run|the drafter read a wrong entry",
    ),
    "run before a fetch has landed": (
        CacheManager._reserve,
        "table.pending_fetches or ",
        "",
        "differs from the plain run|a write to a published position|the drafter read a wrong entry",
    ),
    "ignore the salt": (
        Scheduler._admission,
        "sequence.prefill, claim",
        "m.Prompt(sequence.prefill.tokens), claim",
        "nobody with this salt",
    ),
    "make the matcher at prefill position 0": (
        Sequence.join,
        "bool(submit.grammar)",
        "bool(submit.grammar) and cached == 0",
        "differs from the plain run|an innocent request",
    ),
    "sample with the last token's mask": (
        Guide._follow,
        "guided.mask = None",
        "pass",
        "differs from the plain run|an innocent request",
    ),
    "give a new matcher only the new tokens": (
        Guide._advance,
        "guided.fed or 0 :",
        "-1:",
        "differs from the plain run|an innocent request",
    ),
    "go on from a token that the last stage has not sampled": (
        Scheduler._micro_batch,
        " and not s.awaits_a_token",
        "",
        "a stage lacks a token",
    ),
    "report a step that only the leader has finished": (
        RankGroup._once_all_have_replied,
        "    replies[rank] = reply",
        "    if isinstance(reply, m.StepDone):\n"
        "        return [reply] if rank is self._leader else []\n"
        "    replies[rank] = reply",
        "a rank is still at this step",
    ),
    "take a replacement with other weights": (
        Supervisor._on_ready,
        "_difference(self._expected, ready)",
        "None",
        "a runner with other weights was used",
    ),
    "never preempt": (Scheduler._make_room, "if victim and", "if False and", "did not drain"),
    "run on after a stop string": (Output._write, "if not delta.ending:", "if False:", "ran on after its stop"),
}
PLANTED_IN_SPECULATION = {
    "publish a rejected draft for reuse": (
        CacheManager._settle,
        "table.publish(self.index.partial and table.committed <= table.prefill_length)",
        "rejected = grant.drafts >= len(sampled.get(grant.sequence, ())) > 0; "
        "table.committed += rejected; table.publish(False); table.committed -= rejected",
        "a write to a published position|differs from the plain run",
    ),
    "go on after a hit without the drafter's last entry": (
        CacheManager._open_table,
        "copies.append(m.PageCopy(block.pages, target.pages))",
        "hit.length % self.pool.layout.tokens_per_block and copies.append(m.PageCopy(block.pages, target.pages))",
        "the drafter read a wrong entry",
    ),
    "give back the blocks of drafts in flight": (
        BlockTable.commit,
        "self.horizon - unused if",
        "self.paging.positions_written(self.reserved) if",
        "a write to a (free block|published position)|differs from the plain run|the drafter read a wrong entry",
    ),
    "let drafts move the matcher": (
        Matchers._after_drafts,
        "matcher if at else matcher.copy()",
        "matcher",
        "differs from the plain run|an innocent request",
    ),
    "report drafts beyond a stop": (Scheduler._accept, "delta.cut(count)", "delta", "differs from the plain run"),
}
PLANTED_IN_STATES = {
    "let a state and its snapshots include a rejected draft": (
        Grant.settled,
        "known_end - self.provisional",
        "known_end - self.provisional + self.drafts",
        StatePositions.walk,
        "stored = max(first, settled)",
        "first = min(first, start); stored = min(max(first, settled), end)",
        "differs from the plain run|the drafter read a wrong entry",
    ),
    "let a hit go beyond the last snapshot": (
        SnapshotIndex._last_snapshot,
        "return position, node",
        "return hit.length, node",
        "differs from the plain run|the drafter read a wrong entry",
    ),
    "start from the state that the last owner left": (
        StatePositions.walk,
        "start <= self._lookahead",
        "False",
        "differs from the plain run|the drafter read a wrong entry",
    ),
    "take a state for unchanged by a step after its sequence's end": (
        RecurrentTable.commit_after_release,
        "    if self._position is None or",
        "    return\n    if self._position is None or",
        "differs from the plain run|the drafter read a wrong entry",
    ),
    "give back the blocks of drafts that a step has not reported": (
        RecurrentTable.commit_after_release,
        " or hides_drafts",
        "",
        "a write to a free block",
    ),
}
PLANTED_IN_A_CLUSTER = {
    "lend without a lease": (
        Leases.lend,
        "self.pool.hold(block)",
        "pass",
        Leases.lend,
        "Lease(blocks)",
        "Lease({})",
        "a read of a free block",
    ),
    "rebuild the block list from the index": (
        Leases.lend,
        "    for block in blocks.values():",
        "    nodes = self.index.walk(table.admission.prompt, len(table.admission.prompt))\n"
        "    blocks = {(i, g): b for i, g in blocks if i < len(nodes) and (b := nodes[i].block(g)) and not b.tier}\n"
        "    for block in blocks.values():",
        "a lease lacks a block",
    ),
    "publish what a broken pull brought": (
        Leases.finish,
        " and not done.failure",
        "",
        "differs from the plain run|the drafter read a wrong entry|an innocent request",
    ),
    "free a pull's blocks while it writes": (
        CacheManager._recall,
        "self.send(Address.TRANSFERS, m.Recall(name))",
        "self.send(Address.TRANSFERS, m.Recall(name)); self.leases.finish(m.Transferred(name, True, 'recalled'))",
        "a write to a free block|a read of a free block|a write to a published position",
    ),
    "lend a state that has taken in the last token": (
        RecurrentTable.grant,
        "self._stays_behind and",
        "bool(self.layout.states.replayed_rows) and",
        "differs from the plain run",
    ),
    "never recall a lease": (Router._recall, "if routed.lease:", "if False:", "waited for its timeout"),
    "resume from the start": (
        Router._dispatch,
        "routed.remaining()",
        "structs.replace(routed.remaining(), generated=())",
        "differs from the plain run",
    ),
}

test_a_planted_bug_is_caught = catches_each(PLANTED)
test_a_bug_in_speculation_is_caught = catches_each(PLANTED_IN_SPECULATION, Feature.SPECULATION)
test_a_bug_in_recurrent_states_is_caught = catches_each(PLANTED_IN_STATES, Feature.RECURRENT)
test_a_bug_in_a_cluster_is_caught = catches_each(PLANTED_IN_A_CLUSTER, Feature.ROUTER)


def preemptions_under_steps():
    scenario = plain_scenario(kv_cache_config={"max_tokens": 64, "tokens_per_block": 4})
    return replace(scenario, clients=[client(length=1 + seed, max_tokens=28, seed=seed) for seed in range(6)])


def a_pull_by_a_frozen_runner():
    server = plain_scenario(cache_transceiver_config={"backend": "DEFAULT", "kv_transfer_timeout_ms": LONG_TIMEOUT_MS})
    return replace(
        server,
        routing=RouterConfig(context_urls=("context",), generation_urls=("generation",), request_timeout=3000),
        servers=[server, server],
        faults=[Fault(2, "freeze", server=0)],  # generation servers come first
        clients=[client(length=9, arrives=5)],
    )


# Too few seeds would catch these, so each begins with a scenario of its own.
RARELY_CAUGHT = {
    "take a token from before a preemption": (
        preemptions_under_steps,
        Scheduler._finish_step,
        "if sequence.is_in(step):",
        "if sequence.state is not State.DONE:",
        "a waiting sequence got a token",
    ),
    "never probe a runner": (
        a_pull_by_a_frozen_runner,
        Supervisor._restart_timers,
        "if self._transfer_ids:",
        "if False:",
        "waited for its timeout",
    ),
}


@pytest.mark.parametrize("bug", RARELY_CAUGHT)
def test_a_rare_bug_is_caught(monkeypatch, bug):
    make_scenario, *changes, complaint = RARELY_CAUGHT[bug]
    run(make_scenario())
    plant(monkeypatch, changes)
    with pytest.raises((AssertionError, LookupError), match=complaint):
        run(make_scenario())
