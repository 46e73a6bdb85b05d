"""A fake model. Its "KV" is a hash of all that a position sees, written to and read from the pool
through the real block tables, so one stale, shared or missing block changes its output."""

import math
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, repeat

from actors_engine.gpu.step.walks import before_a_stop
from actors_engine.protocol import messages as m
from actors_engine.protocol.sampling import Scored

from .adapters import FakeAdapterSlots, adapted
from .drafters import entry
from .fake_states import ZEROS, FakeStates, PlainRecurrence, take_in
from .grammars import Crash, plain_masks
from .images import as_read
from .pooling import pooled_vector
from .processors import processed_logits, raw_logits
from .scenario import BROKEN, VOCAB

UNWRITTEN = 0xBAD


def token_bytes(token, _skip_special):
    return bytes([ord("a") + token])


def columns_of(layout):
    """(group, page within the block, window) for each page that a position is written to."""
    return [
        (g, page, group.kind.window) for g, group in enumerate(layout.groups) for page in range(group.pages_per_block)
    ]


def advance(token, histories, columns, weights):
    """Append the new position's value to each column's history, and return its state."""
    seen = [
        sum(past[max(len(past) + 1 - window, 0) :] if window else past)
        for past, (*_, window) in zip(histories, columns, strict=True)
    ]
    state = hash((token + VOCAB * weights, *seen))
    for index, past in enumerate(histories):
        past.append(hash((state, index)))
    return state


def allowed_by(mask):
    return [token for token in range(VOCAB) if mask is None or mask[token // 8] >> token % 8 & 1]


def choose(state, sampling, mask=None, processed=b""):
    allowed = allowed_by(mask)
    return allowed[hash((state, sampling.seed, sampling.choice, *processed)) % len(allowed)]


def score(state, token):
    return Scored(token, -float(state % 2**30), 1, ())


def score_with_rivals(state, token, sampling, mask):
    """Only a search asks for them. Their logprobs are coarse, so that some tie."""
    if not sampling.processed_logprobs:
        return score(state, token)
    rivals = [(rival, -(hash((state, rival)) % 101) / 32) for rival in allowed_by(mask)]
    return Scored(token, 0.0, 1, tuple(sorted(rivals, key=lambda rival: -rival[1])[: sampling.logprobs]))


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    text: str = ""
    ending: m.Ending | None = None
    pooled: bytes = b""
    cached_tokens: int = field(default=0, compare=False)
    drafted: int = field(default=0, compare=False)
    accepted: int = field(default=0, compare=False)
    weights: int = field(default=0, compare=False)


def plain_run(submit, layout, weights=0):
    """What the sequence gives alone, with no pool, steps or actors."""
    weights = adapted(weights, submit.prompt.adapter)
    columns = columns_of(layout)
    sampling = submit.task.sampling
    outcome = Outcome()
    histories = [[] for _ in columns]
    recur = PlainRecurrence(layout)
    states = [advance(recur(token), histories, columns, weights) for token in as_read(submit.prompt)]
    states += [advance(recur(token), histories, columns, weights) for token in submit.generated]
    if isinstance(submit.task, m.Pool):
        return Outcome(pooled=pooled_vector(submit.task, states), ending=m.Ending("stop"))
    if sampling.prompt_logprobs is not None:
        outcome.prompt_logprobs = list(map(score, states, submit.prompt.tokens[1:]))
    state = states[-1]
    token = None
    masks = submit.grammar and plain_masks(submit)
    while not outcome.ending:
        try:
            mask = masks and masks.send(token)
        except Crash:
            break
        if mask and mask.ending:
            outcome.ending, outcome.prompt_logprobs = mask.ending, outcome.prompt_logprobs * bool(outcome.tokens)
            break
        text = (*submit.prompt.tokens, *outcome.tokens)
        processed = processed_logits(outcome.tokens, raw_logits(text)) if submit.processor else b""
        token = choose(state, sampling, mask and mask.bits[0], processed)
        outcome.tokens.append(token)
        outcome.logprobs.append(score_with_rivals(state, token, sampling, mask and mask.bits[0]))
        if token in sampling.stop_tokens:
            outcome.ending = m.Ending("stop", token)
            break
        outcome.text += token_bytes(token, True).decode()
        if stop := max((stop for stop in submit.text.stop if outcome.text.endswith(stop)), key=len, default=None):
            outcome.text = outcome.text.removesuffix(stop)
            outcome.ending = m.Ending("stop", stop)
        elif len(outcome.tokens) == submit.task.max_tokens:
            outcome.ending = m.Ending("length")
        state = advance(recur(token), histories, columns, weights)
    return outcome


@dataclass
class Slot:
    index: int
    join: m.Join
    tokens: list
    tables: list  # for each group, a dict from a block's index to its pages
    histories: list  # of a private run over the same tokens, which says what the drafter's entries should hold
    recur: PlainRecurrence  # likewise
    states: list = field(default_factory=list)
    drafts: list = field(default_factory=list)
    to_pool: list = field(default_factory=list)


class FakeModel:
    def __init__(self, layout, config, on_access, guess):
        self.layout = layout
        self.config = config
        self.columns = columns_of(layout)
        self.on_access = on_access  # called with the (page, offset) pairs that a grant reads, and those that it writes
        self.guess = guess  # called with a sequence, how many tokens it has generated, and how many drafts it may have
        self.memory = {}
        self.draft_memory = {}
        self.host = {}
        self.draft_host = {}
        self.device = self.memory, self.draft_memory
        self.slots = {}
        self.adapters = FakeAdapterSlots(config)
        self.weights = 0
        self.free_slots = list(range(config.max_batch_size))
        self.recurrent = []  # the model's layers, and then the drafter's
        if layout.states:
            memories = self.device[: 1 + layout.paging.lookahead]
            self.recurrent = [FakeStates(layout, memory, on_access, memory is self.draft_memory) for memory in memories]

    def reload(self, weights):
        self.__init__(self.layout, self.config, self.on_access, self.guess)
        self.weights = weights

    def raw_logits(self, step):
        """Before `run`. They depend on the tokens alone, which spares the fake model a forward pass in two halves."""
        joins = {sequence: (slot.join, slot.tokens) for sequence, slot in self.slots.items()}
        joins |= {join.sequence: (join, join.tokens) for join in step.joins}
        rows = {}
        for grant in step.grants:
            join, tokens = joins[grant.sequence]
            start, known = grant.known_rows(len(tokens))
            if join.task.sampling.has_processors and start < known == len(tokens):
                assert not grant.drafts, "drafts for a sequence with a processor"
                rows[grant.sequence] = raw_logits(tokens)
        return m.RawLogits(step.step, rows)

    def run(self, step, masks, processed):
        for sequence in step.leaves:
            self.adapters.leave(self.slots[sequence].join.prompt.adapter)
            self.free_slots.append(self.slots.pop(sequence).index)
        for join in step.joins:
            assert join.sequence not in self.slots and self.free_slots
            tables = [{} for _ in self.layout.block_sizes]
            histories = [[] for _ in self.columns]
            index = self.free_slots.pop()
            self.adapters.join(join.prompt.adapter)
            self.slots[join.sequence] = Slot(
                index, join, list(join.tokens), tables, histories, PlainRecurrence(self.layout)
            )
            for layers in self.recurrent:
                layers.positions.add_sequence(index)
        assert sum(grant.end - grant.start for grant in step.grants) <= self.config.tokens_per_step(on_gpu=False)
        deltas = [
            self._compute(step, grant, masks.get(grant.sequence), processed.get(grant.sequence, b""))
            for grant in step.grants
        ]
        unmasked = tuple(
            join.sequence
            for join in (self.slots[delta.sequence].join for delta in deltas if delta.tokens)
            if (join.guided and join.sequence not in masks)
            or (join.task.sampling.has_processors and join.sequence not in processed)
        )
        deltas = [delta for delta in deltas if delta.sequence not in unmasked]
        broken = [
            delta.sequence
            for delta in deltas
            if delta.tokens and self.slots[delta.sequence].join.task.sampling.seed == BROKEN
        ]
        reported = [
            delta
            for delta in deltas
            if (delta.tokens or delta.prompt_logprobs or delta.ending) and delta.sequence not in broken
        ]
        return m.StepDone(step.step, tuple(reported), tuple(broken), unmasked)

    def swap(self, swap):
        device = self.device
        host = (self.host, self.draft_host)
        for copy in swap.saves:
            self.copy(device, host, copy)
        for copy in swap.fetches:
            self.copy(host, device, copy)

    def copy(self, sources, targets, copy):
        for source, target in zip(sources, targets, strict=True):
            for original, page in zip(copy.source, copy.target, strict=True):
                for offset in range(self.layout.tokens_per_block):
                    target[page, offset] = source.get((original, offset), UNWRITTEN)

    def _compute(self, step, grant, masks, processed):
        slot = self.slots[grant.sequence]
        device = self.device
        for edit in grant.edits:
            count = self.layout.block_sizes[edit.group]
            for at in range(0, len(edit.pages), count):
                slot.tables[edit.group][edit.first_block + at // count] = edit.pages[at : at + count]
        for copy in grant.copies:
            self.on_access(step.epoch, [(page, 0) for page in copy.source], [(page, 0) for page in copy.target])
            self.copy(device, device, copy)
        join = slot.join
        (start, known) = grant.known_rows(len(slot.tokens))
        if start == known:
            return m.Delta(grant.sequence)
        drafts = slot.drafts[: grant.drafts]
        inputs = as_read(join.prompt, slot.tokens)[start:known] + drafts
        if self.recurrent:
            inputs = self.recurrent[0].run(step.epoch, slot.index, slot.tables[-1][0], grant, start, inputs, known)
        states = self._forward(step, slot, start, inputs)
        if isinstance(join.task, m.Pool):
            slot.to_pool = slot.to_pool + states if self.columns else states  # an encoder sees only this step's rows
            if known < len(slot.tokens):
                return m.Delta(grant.sequence)
            return m.Delta(grant.sequence, pooled=pooled_vector(join.task, slot.to_pool), ending=m.Ending("stop"))

        wanted = join.scored_positions(start, known)
        prompt_scores = tuple(score(states[at - 1 - start], slot.tokens[at]) for at in wanted)
        tokens = []
        scores = []
        if known == len(slot.tokens):
            rows = zip(states[known - 1 - start :], masks if masks and join.guided else repeat(None), strict=False)
            for state, mask in rows:
                if tokens == drafts[: len(tokens)]:
                    tokens.append(choose(state, join.task.sampling, mask, processed))
                    scores.append(score_with_rivals(state, tokens[-1], join.task.sampling, mask))
            slot.tokens += tokens
            assert len(slot.tokens) <= self.layout.max_seq_len
            generated = len(slot.tokens) - len(join.prompt)
            slot.drafts = self.guess(join.sequence, generated, grant.proposals) if grant.proposals else []
            if self.recurrent:
                slot.drafts = list(before_a_stop(slot.drafts, join.task.sampling))
        if self.layout.paging.lookahead:
            self._run_drafter(step, slot, start, states, start + len(states) + grant.proposals)
        if self.recurrent[1:]:
            self._run_recurrent_drafter(step, slot, grant, start, known, start + len(states))
        counts = {"drafted": len(drafts), "accepted": max(len(tokens) - 1, 0), "proposed": tuple(slot.drafts)}
        return m.Delta(grant.sequence, tuple(tokens), tuple(scores), prompt_scores, **counts)

    def _forward(self, step, slot, start, tokens):
        reads = [self._places(slot, column, _seen(column, start)) for column in self.columns]
        writes = [self._places(slot, column, range(start, start + len(tokens))) for column in self.columns]
        self.on_access(step.epoch, list(chain(*reads)), list(chain(*writes)))
        histories = [[self.memory.get(place, UNWRITTEN) for place in places] for places in reads]
        states = [advance(token, histories, self.columns, self._weights(slot)) for token in tokens]
        for places, past in zip(writes, histories, strict=True):
            self.memory.update(zip(places, past[-len(places) :], strict=True))
        return states

    def _run_drafter(self, step, slot, start, states, horizon):
        """As MTP does: it writes one position ahead of each row, and further on for its drafts."""
        column = max(self.columns, key=lambda column: column[2] or math.inf)
        tokens = slot.tokens
        missing = as_read(slot.join.prompt, tokens)[len(slot.states) : start]
        slot.states += [
            advance(slot.recur(token), slot.histories, self.columns, self._weights(slot)) for token in missing
        ]
        seen = [position for position in _seen(column, start + 1) if position]
        written = range(start + 1, max(horizon, start + len(states) + 1))
        reads = self._places(slot, column, seen)
        writes = self._places(slot, column, written)
        self.on_access(step.epoch, reads, writes)
        expected = [entry(slot.states[position - 1], tokens[position]) for position in seen]
        assert [self.draft_memory.get(place) for place in reads] == expected, "the drafter read a wrong entry"
        entries = chain(map(entry, states, tokens[start + 1 :]), repeat(UNWRITTEN))
        self.draft_memory.update(zip(writes, entries, strict=False))

    def _run_recurrent_drafter(self, step, slot, grant, start, known, end):
        """As a draft model does: it goes over the rows again, one position further on, the rejected ones too."""
        first = start + 1 if start else 0
        tokens = [*slot.tokens[first:], *repeat(UNWRITTEN, end)][: end + 1 - first]
        states = self.recurrent[1].run(step.epoch, slot.index, slot.tables[-1][0], grant, first, tokens, known)
        assert states[0] == reduce(take_in, slot.tokens[: first + 1], ZEROS), "the drafter read a wrong entry"

    def _weights(self, slot):
        return adapted(self.weights, self.adapters.met_by(slot.join.prompt.adapter))

    def _places(self, slot, column, positions):
        size = self.layout.tokens_per_block
        return [(slot.tables[column[0]][at // size][column[1]], at % size) for at in positions]


def _seen(column, position):
    return range(max(position + 1 - column[2], 0) if column[2] else 0, position)
