"""A stand-in for the model. Its "KV" is a hash of all that a position sees, written to and read from the pool
through the real block tables, so one stale, shared or missing block changes its output."""

from dataclasses import dataclass, field

from actors_engine.protocol import messages as m
from actors_engine.protocol.sampling import Scored

from .grammars import Crash, plain_masks
from .scenario import BROKEN, VOCAB

UNWRITTEN = 0xBAD


def token_bytes(token, _skip_special):
    return bytes([ord("a") + token])


def columns_of(layout):
    """(group, page within the block, window) for each page that a position is written to."""
    return [(g, page, group.window) for g, group in enumerate(layout.groups) for page in range(group.pages_per_block)]


def advance(token, histories, columns):
    """Append the new position's value to each column's history, and return its state."""
    seen = [
        sum(past[max(len(past) + 1 - window, 0) :] if window else past)
        for past, (*_, window) in zip(histories, columns, strict=True)
    ]
    state = hash((token, *seen))
    for index, past in enumerate(histories):
        past.append(hash((state, index)))
    return state


def choose(state, sampling, mask=None):
    allowed = [token for token in range(VOCAB) if mask is None or mask[token // 8] >> token % 8 & 1]
    return allowed[hash((state, sampling.seed, sampling.choice)) % len(allowed)]


def score(state, token):
    return Scored(token, -float(state % 2**30), 1, ())


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    text: str = ""
    ending: m.Ending | None = None
    cached_tokens: int = field(default=0, compare=False)


def plain_run(submit, layout):
    """What the sequence gives alone, with no pool, steps or actors."""
    columns, sampling, outcome = columns_of(layout), submit.sampling, Outcome()
    histories = [[] for _ in columns]
    states = [advance(token, histories, columns) for token in submit.prompt]
    if sampling.prompt_logprobs is not None:
        outcome.prompt_logprobs = list(map(score, states, submit.prompt[1:]))
    state, token, masks = states[-1], None, submit.grammar and plain_masks(submit)
    while not outcome.ending:
        try:
            mask = masks and masks.send(token)
        except Crash:
            break
        if mask and mask.ending:
            outcome.ending, outcome.prompt_logprobs = mask.ending, outcome.prompt_logprobs * bool(outcome.tokens)
            break
        token = choose(state, sampling, mask and mask.bits)
        outcome.tokens.append(token)
        outcome.logprobs.append(score(state, token))
        if token in sampling.stop_tokens:
            outcome.ending = m.Ending("stop", token)
            break
        outcome.text += token_bytes(token, True).decode()
        if stop := max((stop for stop in submit.text.stop if outcome.text.endswith(stop)), key=len, default=None):
            outcome.text, outcome.ending = outcome.text.removesuffix(stop), m.Ending("stop", stop)
        elif len(outcome.tokens) == submit.max_tokens:
            outcome.ending = m.Ending("length")
        state = advance(token, histories, columns)
    return outcome


@dataclass
class Seated:
    join: m.Join
    tokens: list
    tables: list  # for each group, a dict from a block's index to its pages


class StandIn:
    def __init__(self, layout, config, on_access):
        self.layout, self.config, self.columns = layout, config, columns_of(layout)
        self.on_access = on_access  # called with the slots that a grant reads, and those that it writes
        self.memory, self.host = {}, {}
        self.seated = {}

    def run(self, step, masks):
        for sequence in step.leaves:
            del self.seated[sequence]
        for join in step.joins:
            assert join.sequence not in self.seated
            self.seated[join.sequence] = Seated(join, list(join.tokens), [{} for _ in self.layout.groups])
        assert len(self.seated) <= self.config.max_batch_size
        assert sum(grant.end - grant.start for grant in step.grants) <= self.config.max_num_tokens
        deltas = [self._compute(step, grant, masks.get(grant.sequence)) for grant in step.grants]
        guided = [delta.sequence for delta in deltas if delta.tokens and self.seated[delta.sequence].join.guided]
        unmasked = tuple(sequence for sequence in guided if sequence not in masks)
        deltas = [delta for delta in deltas if delta.sequence not in unmasked]
        broken = [
            delta.sequence
            for delta in deltas
            if delta.tokens and self.seated[delta.sequence].join.sampling.seed == BROKEN
        ]
        reported = [
            delta for delta in deltas if (delta.tokens or delta.prompt_logprobs) and delta.sequence not in broken
        ]
        return m.StepDone(step.step, tuple(reported), tuple(broken), unmasked)

    def swap(self, swap):
        for copy in swap.saves:
            self._copy(self.memory, self.host, copy)
        for copy in swap.fetches:
            self._copy(self.host, self.memory, copy)

    def _copy(self, source, target, copy):
        for original, page in zip(copy.source, copy.target, strict=True):
            for slot in range(self.layout.tokens_per_block):
                target[page, slot] = source.get((original, slot), UNWRITTEN)

    def _compute(self, step, grant, mask):
        seated, size = self.seated[grant.sequence], self.layout.tokens_per_block
        for edit in grant.edits:
            count = self.layout.groups[edit.group].pages_per_block
            for at in range(0, len(edit.pages), count):
                seated.tables[edit.group][edit.first_block + at // count] = edit.pages[at : at + count]
        for copy in grant.copies:
            self.on_access(step, [(page, 0) for page in copy.source], [(page, 0) for page in copy.target])
            self._copy(self.memory, self.memory, copy)
        if grant.start == grant.end:
            return m.Delta(grant.sequence)

        def slots(column, positions):
            return [(seated.tables[column[0]][at // size][column[1]], at % size) for at in positions]

        reads = [slots(c, range(max(grant.start + 1 - c[2], 0) if c[2] else 0, grant.start)) for c in self.columns]
        writes = [slots(column, range(grant.start, grant.end)) for column in self.columns]
        self.on_access(step, [slot for own in reads for slot in own], [slot for own in writes for slot in own])
        histories = [[self.memory.get(slot, UNWRITTEN) for slot in own] for own in reads]
        states = [advance(seated.tokens[at], histories, self.columns) for at in range(grant.start, grant.end)]
        for own, past in zip(writes, histories, strict=True):
            self.memory.update(zip(own, past[-len(own) :], strict=True))

        join = seated.join
        wanted = range(max(grant.start + 1, join.score_from), min(grant.end + 1, join.prompt_length))
        prompt_scores = tuple(score(states[at - 1 - grant.start], seated.tokens[at]) for at in wanted)
        if grant.end < len(seated.tokens):
            return m.Delta(grant.sequence, prompt_logprobs=prompt_scores)
        seated.tokens.append(token := choose(states[-1], join.sampling, mask if join.guided else None))
        assert len(seated.tokens) <= self.layout.max_seq_len
        return m.Delta(grant.sequence, (token,), (score(states[-1], token),), prompt_scores)
