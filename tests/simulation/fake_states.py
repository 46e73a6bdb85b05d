"""Fake recurrent layers. Their state is a hash of all tokens before it, and lies in the pool's pages, so a snapshot
that is stale or misplaced changes the output. The runner's own `StatePositions` says what to walk."""

from functools import reduce

from actors_engine.gpu.step.walks import StatePositions

ZEROS = 0


def take_in(state, token):
    return hash((state, token))


class PlainRecurrence:
    """Turns each token in turn into what the attention layers get for it."""

    def __init__(self, layout):
        self.is_recurrent = bool(layout.states)
        self.state = ZEROS

    def __call__(self, token):
        self.state = take_in(self.state, token)
        return self.state if self.is_recurrent else token


class FakeStates:
    def __init__(self, layout, memory, on_access, is_drafter):
        self.memory = memory
        self.on_access = on_access
        self.lookahead = layout.paging.lookahead if is_drafter else 0
        self.most_kept = layout.states.kept_rows(is_drafter)
        self.positions = StatePositions(self.lookahead)
        self.kept = {}  # by slot, the tokens from its state's position on

    def run(self, epoch, slot, pages, grant, start, tokens, known_end):
        """Returns the state after each of the tokens."""
        walk = self.positions.walk(slot, start, start + len(tokens), grant.settled(known_end) + self.lookahead)
        replayed = self.kept.get(slot, [])[: walk.start - walk.first]
        assert walk.first <= walk.start == walk.first + len(replayed), "a state is not where its sequence goes on"
        states = [ZEROS if walk.from_zeros else self._read(epoch, pages)]
        for token in replayed + tokens:
            states.append(take_in(states[-1], token))
        stores = {snapshot.position + self.lookahead: snapshot.pages for snapshot in grant.snapshots}
        assert walk.stored not in stores, "a row is to be stored twice"
        for position, target in (stores | {walk.stored: pages}).items():
            if position > walk.first:
                self._write(epoch, target, states[position - walk.first])
        self.kept[slot] = (replayed + tokens)[walk.stored - walk.first :][: self.most_kept]
        return states[1 + len(replayed) :]

    def _read(self, epoch, pages):
        self.on_access(epoch, [(page, 0) for page in pages], [])
        values = [self.memory.get((page, 0)) for page in pages]
        return values[0] if len(set(values)) == 1 else reduce(take_in, values)

    def _write(self, epoch, pages, state):
        self.on_access(epoch, [], [(page, 0) for page in pages])
        self.memory.update({(page, 0): state for page in pages})
