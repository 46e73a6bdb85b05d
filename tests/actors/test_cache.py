"""The cache manager by itself."""

import itertools
import random
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from actors_engine.actors.cache import CacheManager
from actors_engine.protocol import messages as m
from simulation.invariants import audit
from simulation.scenario import plain_scenario


class Driver:
    """Plays the scheduler, one step at a time."""

    def __init__(self, **options):
        scenario = plain_scenario(**options)
        self.layout, self.cache, self.ids = scenario.layout, CacheManager(scenario.config), itertools.count()
        self.cache.handle(m.RunnerUp(1, self.layout), 0)

    def step(self, budget, running=(), waiting=()):
        step = next(self.ids)
        ((_, reserved),) = self.cache.handle(m.Reserve(step, budget, running, waiting), 0)
        for grant in reserved.grants:
            self.cache.handle(m.Settle(step), 0)
            return grant
        return None

    def admit(self, tokens, budget, salt=""):
        admission = m.Admission(next(self.ids), m.Prompt(tuple(tokens), salt), len(tokens), len(tokens) - 1)
        return self.step(budget, waiting=(admission,))

    def release(self, sequence):
        self.cache.handle(m.Release(sequence), 0)


class AgainstANaiveModel(RuleBasedStateMachine):
    """The model keeps, for each position of the pool, the whole prefix that was written there."""

    @initialize(
        windows=st.sampled_from([[None], [None, 3], [5, 5, None], [4]]),
        block=st.sampled_from([1, 2, 4]),
        blocks=st.sampled_from([5, 12, 2000]),
        partial=st.booleans(),
    )
    def start(self, windows, block, blocks, partial):
        cache = {"tokens_per_block": block, "max_tokens": blocks * block, "enable_partial_reuse": partial}
        self.driver = Driver(windows=windows, positions=24, kv_cache_config=cache)
        self.block, self.partial, self.roomy = block, partial, blocks == 2000
        self.memory, self.running, self.computed = {}, {}, set()

    @rule(
        tokens=st.lists(st.integers(0, 1), min_size=1, max_size=20),
        salt=st.sampled_from(["", "", "x"]),
        budget=st.integers(1, 20),
    )
    def admit(self, tokens, salt, budget):
        text = (salt, *tokens[: self.driver.layout.max_seq_len])
        longest = max(n for n in range(len(text) - 1) if n == 0 or text[: n + 1] in self.computed)
        longest -= 0 if self.partial else longest % self.block
        grant = self.driver.admit(text[1:], budget, salt)
        assert grant or self.running, "an empty pool must admit"
        if grant:
            assert grant.start == longest if self.roomy else grant.start <= longest
            self.running[grant.sequence] = text, {}, 0
            self.compute(grant)

    @precondition(lambda self: self.running)
    @rule(pick=st.integers(0, 9), budget=st.integers(1, 8), release=st.booleans())
    def go_on_or_release(self, pick, budget, release):
        sequence = list(self.running)[pick % len(self.running)]
        text, _, done = self.running[sequence]
        if release or done == len(text) - 1:
            self.driver.release(sequence)
            del self.running[sequence]
        else:
            self.compute(
                self.driver.step(budget, running=(m.RowsWanted(sequence, len(text) - 1),))
            )  # its claim is safe

    def compute(self, grant):
        text, table, _ = self.running[grant.sequence]
        groups = self.driver.layout.groups
        for edit in grant.edits:
            for at, page in enumerate(edit.pages):
                index, column = divmod(at, groups[edit.group].pages_per_block)
                table[edit.group, column, edit.first_block + index] = page
        for copy in grant.copies:
            for (source, target), place in itertools.product(
                zip(copy.source, copy.target, strict=True), range(self.block)
            ):
                self.memory[target, place] = self.memory.get((source, place))
        for position in range(grant.start, grant.end):
            self.computed.add(text[: position + 2])
            for number, group in enumerate(groups):
                for column in range(group.pages_per_block):
                    for seen in range(max(position + 1 - (group.kind.window or 99), 0), position + 1):
                        place, content = (
                            (table[number, column, seen // self.block], seen % self.block),
                            (number, column, text[: seen + 2]),
                        )
                        if seen == position:
                            self.memory[place] = content
                        assert self.memory[place] == content
        self.running[grant.sequence] = text, table, grant.end

    @invariant()
    def the_books_balance(self):
        assert bool(audit(self.driver.cache)) <= bool(self.running)


TestAgainstANaiveModel = AgainstANaiveModel.TestCase
TestAgainstANaiveModel.settings = settings(max_examples=150, stateful_step_count=40)


def test_prompts_with_one_hash_stay_apart():
    driver, first, second = Driver(kv_cache_config={"tokens_per_block": 1}), (0, 7), (sys.hash_info.modulus, 7)
    assert hash(first[:1]) == hash(second[:1])
    driver.release(driver.admit(first, 9).sequence)
    assert (driver.admit(second, 9).start, driver.admit(first, 9).start) == (0, 1)


@pytest.mark.parametrize(("windows", "fit"), [([5500] * 26, 8), (([512] * 5 + [5500]) * 4 + [512, 512], 33)])
def test_windows_let_more_than_28_run_where_8_do_with_full_attention(windows, fit):
    driver = Driver(windows=windows, positions=5500, kv_cache_config={"max_tokens": 8 * 5504})
    for running in itertools.count():
        if not (grant := driver.admit([running] * 5500, 512)):
            break
        while grant.end < 5500:
            grant = driver.step(512, running=(m.RowsWanted(grant.sequence, 5500),))
    assert running == len(driver.cache.tables) == fit


def test_lookup_and_eviction_cost_no_more_with_ten_times_the_blocks():
    """Counted in lines run, which unlike seconds do not depend on the machine."""

    def lines_per_request(blocks):
        driver, rng = Driver(kv_cache_config={"tokens_per_block": 4, "max_tokens": 4 * blocks}), random.Random(0)
        lines = 0

        def serve(requests):
            for _ in range(requests):
                driver.release(driver.admit([7] * 10 + rng.choices(range(1000), k=30), 64).sequence)

        def count(*_):
            nonlocal lines
            lines += 1
            return count

        serve(blocks // 7)
        evictions, before = driver.cache.pool.evictions, sys.gettrace()
        sys.settrace(count)
        serve(100)
        sys.settrace(before)
        assert driver.cache.pool.evictions - evictions == 800
        return lines

    assert lines_per_request(20_000) < 1.05 * lines_per_request(2_000)
