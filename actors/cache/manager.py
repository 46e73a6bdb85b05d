"""Admission, and the blocks for each step."""

from ...protocol import messages as m
from ...protocol.marks import Mark
from ...protocol.messages import Address
from ..core import Core
from .pool import Pool
from .table import Table


class CacheManager(Core):
    pool: Pool  # from the first runner on

    def __init__(self) -> None:
        super().__init__()
        self.tables: dict[int, Table] = {}
        self.steps: dict[int, list[tuple[Table, m.Grant]]] = {}

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Reserve():
                self._reserve(message)
            case m.Settle(step):
                self._settle(step)
            case m.Release(sequence):
                self._release(sequence)
            case m.RunnerUp(layout=layout):  # all that the last runner held is gone
                self.pool, self.tables, self.steps = Pool(layout), {}, {}
            case _:
                raise TypeError(message)

    def _reserve(self, reserve: m.Reserve) -> None:
        budget, starved = reserve.budget, None
        held: list[tuple[Table, m.Grant]] = []

        def grant(sequence: int, table: Table, wanted: int) -> bool:
            nonlocal budget
            start, asked = table.reserved, min(wanted, table.reserved + budget)
            end = min(asked, table.reach)
            if start < end < asked:
                self.mark(Mark.CHUNK_SHRUNK)
            if start < end:
                table.holders += 1
                held.append((table, m.Grant(sequence, start, end, table.extend(end))))
                budget -= end - start
            return start < end

        for want in reserve.wants:
            if budget and not grant(want.sequence, self.tables[want.sequence], want.end) and starved is None:
                starved = want.sequence
        for newcomer in reserve.newcomers:
            if starved is not None or budget < (len(newcomer.tokens) if newcomer.whole else 1):
                break
            table = Table(self.pool, newcomer.claim)
            if self._has_room(table, reserve.budget) and grant(newcomer.sequence, table, len(newcomer.tokens)):
                self.tables[newcomer.sequence] = table
            else:
                self.mark(Mark.ADMISSION_REFUSED)
                starved = newcomer.sequence

        if held:
            self.steps[reserve.step] = held
        if starved is not None and self._blocks_are_returning():
            self.mark(Mark.WAITED_FOR_RETURNING_BLOCKS)
            starved = None
        self.send(Address.SCHEDULER, m.Reserved(reserve.step, tuple(grant for _, grant in held), starved))

    def _has_room(self, newcomer: Table, chunk: int) -> bool:
        """Whether every claim can be met together, with room for one chunk to pass through the windows."""
        if not self.tables:
            return True
        layout, pages = self.pool.layout, 0
        for index, group in enumerate(layout.groups):
            tables = [*self.tables.values(), newcomer]
            needs = [layout.group_need(group, max(table.claim, table.reserved)) for table in tables]
            if group.window:
                passing = min(layout.blocks(chunk), layout.blocks(newcomer.claim) - needs[-1] // group.pages_per_block)
                pages += sum(needs) + passing * group.pages_per_block
            else:
                have = sum(len(table.blocks[index]) for table in tables) * group.pages_per_block
                pages += self.pool.held[index] + sum(needs) - have
        return pages <= layout.pages

    def _blocks_are_returning(self) -> bool:
        tables = (table for held in self.steps.values() for table, _ in held)
        return any(table.released or any(table.behind_window(table.reserved)) for table in tables)

    def _settle(self, step: int) -> None:
        for table, grant in self.steps.pop(step):
            if not table.released:  # else its rows may have been left out of the step
                table.committed = grant.end
                if table.slide():
                    self.mark(Mark.WINDOW_SLID)
            table.let_go()

    def _release(self, sequence: int) -> None:
        if table := self.tables.pop(sequence, None):
            if table.holders > 1:
                self.mark(Mark.RELEASED_UNDER_A_STEP)
            table.released = True
            table.let_go()
