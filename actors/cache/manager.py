"""Admission, and the blocks for each step."""

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import structs

from ...protocol import messages as m
from ...protocol.config.engine import EngineConfig
from ...protocol.marks import Mark
from ...protocol.messages import Address
from ..core import Core
from .blocks import DEVICE, HOST, Block
from .host import HostTier
from .index import PrefixHit, PrefixIndex
from .leases import Leases
from .pool import BlockPool
from .snapshots import SnapshotIndex
from .table import BlockTable

STATES_PER_STEP = 3  # for which the host tier makes room: a new sequence's recurrent state, and its usual snapshots


@dataclass
class Reservation:
    """What one step holds."""

    budget: int  # of tokens, that is left
    grants: list[tuple[BlockTable, m.Grant]] = field(default_factory=list)
    originals: list[Block] = field(default_factory=list)  # of the partial blocks that it copies


class AdmissionResult(Enum):
    ADMITTED = auto()
    LATER = auto()  # what it needs is on its way; those behind it may pass
    NO_BUDGET = auto()
    NO_ROOM = auto()


class CacheManager(Core):
    # From the first runner on:
    pool: BlockPool
    index: PrefixIndex
    host: HostTier
    leases: Leases

    def __init__(self, config: EngineConfig) -> None:
        super().__init__()
        self.config = config
        self.options = config.kv_cache_config
        self.tables: dict[int, BlockTable] = {}
        self.steps: dict[int, Reservation] = {}
        self._has_pool = False

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Reserve():
                self._reserve(message)
            case m.Settle():
                self._settle(message)
            case m.Release(sequence) if sequence in self.tables:
                self._release(self.tables.pop(sequence))
            case m.Release(sequence) if self._has_pool:  # it was waiting
                self._forget_pull(sequence)
            case m.Recall(name) if self._has_pool:
                self._recall(name)
            case m.Discard(prompts) if self._has_pool and self.index.partial:
                for prompt in prompts:
                    self.pool.discard(self.index.last_blocks(prompt))
            case m.Release() | m.Recall() | m.Discard():
                pass
            case m.Transferred():
                self.leases.finish(message)
            case m.Swapped(swap):
                self.host.finish(swap)
            case m.RunnerUp():
                self._start_over(message)
            case _:
                raise TypeError(message)

    def act(self) -> None:
        if self._has_pool and self.host.pool.size:
            self._save_ahead()

    def _start_over(self, runner: m.RunnerUp) -> None:
        """All that the last runner held is gone."""
        if self.config.cache_transceiver_config.backend:
            self.send(Address.TRANSFERS, runner)
        self.pool = BlockPool(runner.layout, DEVICE)
        self.tables = {}
        self.steps = {}
        index_class = SnapshotIndex if runner.layout.states else PrefixIndex
        self.index = index_class(runner.layout, self.options.enable_partial_reuse)
        self.host = HostTier(self.pool, runner.epoch)
        self.leases = Leases(self.pool, self.index, runner.epoch)
        self._has_pool = True
        self.send(Address.CLIENTS, runner)  # only now can requests be taken, and statistics be read

    # A step.

    def _reserve(self, reserve: m.Reserve) -> None:
        step = Reservation(reserve.budget)
        starved = None
        for wanted in reserve.running:
            table = self.tables[wanted.sequence]
            if table.pending_fetches or not step.budget:
                continue
            if table.reserved < table.prepared or table.reserved < table.reach:
                self._grant(step, table, wanted.end)
            elif starved is None:
                starved = wanted.sequence
        is_short_of_pages = starved is not None
        if is_short_of_pages:
            self._make_pulls_give_way()
        for admission in () if is_short_of_pages else reserve.waiting:
            result = self._admit(step, admission) if step.budget else AdmissionResult.NO_BUDGET
            if result is AdmissionResult.NO_ROOM:
                self.mark(Mark.ADMISSION_REFUSED)
                starved = admission.sequence
            if result in (AdmissionResult.NO_ROOM, AdmissionResult.NO_BUDGET):
                break
        if reserve.drafts and not is_short_of_pages:
            self._grant_drafts(step, reserve.drafts)
        if step.grants:
            self.steps[reserve.step] = step
        if starved is not None and self._blocks_are_returning():
            self.mark(Mark.WAITED_FOR_RETURNING_BLOCKS)
            starved = None
        self.send(Address.SCHEDULER, m.Reserved(reserve.step, tuple(grant for _, grant in step.grants), starved))

    def _grant(self, step: Reservation, table: BlockTable, wanted: int, copies: tuple[m.PageCopy, ...] = ()) -> None:
        start = table.reserved
        end = wanted if wanted - start <= step.budget else start + step.budget
        if end > table.prepared and end > table.reach:
            self.mark(Mark.CHUNK_SHRUNK)
            end = table.reach
        table.holders += 1
        step.budget -= end - start
        step.grants.append((table, table.grant(end, copies)))

    def _grant_drafts(self, step: Reservation, drafts_wanted: dict[int, m.DraftsWanted]) -> None:
        """Drafts get the rows and the pages that are left over, so they never hold up a token."""
        for at, (table, grant) in enumerate(step.grants):
            if (wanted := drafts_wanted.get(grant.sequence)) and grant.end == wanted.after:
                room = min(table.reach, wanted.limit) - grant.end
                drafts = min(wanted.drafts, step.budget, room)
                proposals = min(wanted.proposals, room - drafts, max(wanted.limit - grant.end - drafts - 1, 0))
                if drafts < wanted.drafts and grant.end + drafts < wanted.limit:
                    self.mark(Mark.DRAFTS_SHRUNK)
                step.budget -= drafts
                end = grant.end + drafts
                edits = grant.edits + table.extend(end, proposals)
                wider = structs.replace(grant, end=end, edits=edits, drafts=drafts, proposals=proposals)
                step.grants[at] = table, wider

    def _blocks_are_returning(self) -> bool:
        steps = self.steps.values()
        grants = [grant for step in steps for grant in step.grants]
        return (
            self.host.will_free_pages
            or bool(self.leases.open)
            or any(step.originals for step in steps)
            or any(table.released or any(table.unneeded_from(table.reserved)) for table, _ in grants)
            or any(grant.drafts or table.holds_blocks_for_a_step for table, grant in grants)
        )

    def _settle(self, settle: m.Settle) -> None:
        step = self.steps.pop(settle.step)
        sampled = {delta.sequence: delta.tokens for delta in settle.deltas}
        for table, grant in step.grants:
            if not table.released:
                if table.commit(grant, sampled.get(grant.sequence, ())):
                    self.mark(Mark.DRAFT_ROWS_RETURNED)
                # While decoding, a partial block would move in the index with every token, and nobody waits for it.
                table.publish(self.index.partial and table.committed <= table.prefill_length)
                if table.admission.lease and sampled.get(grant.sequence):
                    self._lend(table)
                if table.frees_while_running and table.free_unneeded():
                    self.mark(Mark.WINDOW_SLID)
            elif grant.sequence in settle.sequences:  # else its rows were left out of the step
                table.commit_after_release(grant, sampled.get(grant.sequence, ()))
            table.drop()
        for block in step.originals:
            self.pool.drop(block)

    def _release(self, table: BlockTable) -> None:
        if table.holders > 1:
            self.mark(Mark.RELEASED_UNDER_A_STEP)
        if table.pending_fetches:
            self.mark(Mark.RELEASED_UNDER_A_FETCH)
        table.released = True
        table.publish(self.index.partial)
        table.drop()

    def _save_ahead(self) -> None:
        """Keep enough pages available for the next few steps, so that none of them waits for a save."""
        layout = self.pool.layout
        blocks_per_step = layout.blocks(layout.tokens_per_step) + len(self.tables)
        pages_per_step = blocks_per_step * layout.pages_per_block + STATES_PER_STEP * layout.pages_per_state
        self.host.save_until((self.config.steps_in_flight + 1) * pages_per_step)
        if swap := self.host.take_swap():
            if swap.saves:
                self.mark(Mark.SAVED_TO_HOST)
            self.send(Address.SUPERVISOR, swap)

    # Admission.

    def _reuses(self, prompt: m.Prompt) -> bool:
        return self.options.enable_block_reuse or prompt.is_private

    def _admit(self, step: Reservation, admission: m.Admission) -> AdmissionResult:
        layout = self.pool.layout
        reuse = self._reuses(admission.prompt)
        if admission.source:
            if not reuse:  # what is pulled still goes through the index, in a namespace that no other prompt has
                private = structs.replace(admission.prompt, namespace=admission.source.lease)
                admission = structs.replace(admission, prompt=private)
            if result := self._pull(admission):
                return result
        hit = PrefixHit(0, [])
        if reuse or admission.source:
            hit = self.index.find(admission.prompt, admission.reusable, to_the_token=bool(admission.source))
        found = list(hit.blocks(layout))
        whole_blocks = hit.length // layout.tokens_per_block
        if reuse and self.index.is_being_computed(admission, hit, self.tables.values()):
            self.mark(Mark.WAITED_FOR_SAME_PREFIX)
            return AdmissionResult.LATER
        if any(block.tier == HOST and (block.holders or self.host.is_busy) for _, block in found):
            return AdmissionResult.LATER
        if not admission.may_chunk and step.budget < len(admission.prompt) - hit.length:
            return AdmissionResult.NO_BUDGET
        if not self._has_room(admission, [block for index, block in found if index < whole_blocks and block.holders]):
            return AdmissionResult.NO_ROOM

        # Hold what was found, so that making room for the rest cannot evict it.
        pools = self.pool, self.host.pool
        for _, block in found:
            pools[block.tier].hold(block)
        new_blocks = layout.paging.blocks_written(hit.length + 1) - whole_blocks  # for its first row
        fetched = sum(len(block.pages) for index, block in found if index < whole_blocks and block.tier == HOST)
        needed = new_blocks * layout.pages_per_block + layout.pages_per_state + fetched
        self.host.save_until(needed)
        if fits := needed <= self.pool.available:
            self._open_table(step, admission, hit, found)
        for _, block in reversed(found):
            pools[block.tier].drop(block)
        return AdmissionResult.ADMITTED if fits else AdmissionResult.NO_ROOM

    def _open_table(
        self, step: Reservation, admission: m.Admission, hit: PrefixHit, found: list[tuple[int, Block]]
    ) -> None:
        """Whole blocks on the device are shared. The others are copied into new blocks."""
        whole_blocks = hit.length // self.pool.layout.tokens_per_block
        targets = []
        copies = []
        path = [self.index.root(admission.prompt), *hit.nodes[:whole_blocks]] if self._reuses(admission.prompt) else []
        table = self.index.open_table(self.pool, admission, hit, path)
        self.tables[admission.sequence] = table
        self.leases.tried.discard(admission.sequence)
        for index, block in found:
            if block.tier == DEVICE:
                self.pool.hold(block)
            is_shared = block.tier == DEVICE and index < whole_blocks
            target = block if is_shared else self.pool.allocate(block.group)
            targets.append(target)
            if block.tier == HOST:
                self.host.fetch(block, target, index < whole_blocks, table)
            elif not is_shared:
                step.originals.append(block)
                copies.append(m.PageCopy(block.pages, target.pages))
        table.begin_with(targets)
        if whole_blocks:
            self.mark(Mark.HIT)
        if copies and len(hit.nodes) > whole_blocks:
            self.mark(Mark.PARTIAL_HIT)
        if table.pending_fetches:
            self.mark(Mark.HOST_HIT)
        # One that waits for a fetch is admitted without rows, so that it can be preempted like any other holder.
        self._grant(step, table, hit.length if table.pending_fetches else len(admission.prompt), tuple(copies))

    def _has_room(self, admission: m.Admission, shared: list[Block]) -> bool:
        """Whether every claim can be met together, with room for one chunk of this one's rows."""
        if not self.tables:
            return True
        layout = self.pool.layout
        tables = self.tables.values()
        claims = [admission.claim, *(max(table.admission.claim, table.reserved) for table in tables)]
        pages = len(claims) * layout.pages_per_state
        for number, group in enumerate(layout.groups):
            blocks = sum(group.kind.most_blocks(layout.paging, claim) for claim in claims)
            blocks += group.kind.extra_blocks_for_chunk(layout.paging, admission.claim, layout.tokens_per_step)
            if group.kind.keeps_all_blocks:  # a block that is shared stays so, and counts once
                blocks -= sum(len(table.blocks[number]) for table in tables)
                blocks -= sum(block.group == number for block in shared)
                pages += self.pool.held[number]
            pages += blocks * group.pages_per_block
        return pages <= layout.pages

    # Transfers.

    def _lend(self, table: BlockTable) -> None:
        if len(self.leases.open) < self.config.max_open_sequences and table.admission.lease not in self.leases.open:
            self.mark(Mark.LENT)
            self.send(Address.TRANSFERS, self.leases.lend(table))

    def _pull(self, admission: m.Admission) -> AdmissionResult | None:
        """None once it need not wait for any blocks. A pull starts only when its sequence could, too."""
        if any(other.sequence == admission.sequence for _, other in self.leases.pulls()):
            return AdmissionResult.LATER
        if admission.sequence in self.leases.tried:
            return None
        present, missing = self.leases.look_up(admission)
        if missing and self.leases.is_being_pulled(admission, missing):
            return AdmissionResult.LATER
        if missing and not self._has_room(admission, [block for block in present.values() if block.holders]):
            return AdmissionResult.NO_ROOM
        self.host.save_until(self.leases.pages_for(present, missing))
        if missing and self.leases.pages_for(present, missing) > self.pool.available:
            if self.tables or self.steps or self.leases.pulls() or self.host.will_free_pages:
                return AdmissionResult.NO_ROOM
            missing = []  # it would never fit
        self.mark(Mark.NOTHING_TO_PULL if not missing else Mark.PULLED_IN_PART if present else Mark.PULLED)
        self.send(Address.TRANSFERS, self.leases.pull(admission, present if missing else {}, missing))
        return AdmissionResult.LATER if missing else None

    def _make_pulls_give_way(self) -> None:
        """A sequence that runs goes before those that wait, however slow their peers are."""
        for name, _ in self.leases.pulls():
            self.mark(Mark.PULL_MADE_WAY)
            self._recall(name)

    def _forget_pull(self, sequence: int) -> None:
        self.leases.tried.discard(sequence)
        for name, admission in self.leases.pulls():
            if admission.sequence == sequence:
                self.mark(Mark.RELEASED_UNDER_A_PULL)
                self._recall(name)

    def _recall(self, name: str) -> None:
        if self.leases.recall(name):
            self.send(Address.TRANSFERS, m.Recall(name))
