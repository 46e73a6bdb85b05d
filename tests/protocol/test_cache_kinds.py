"""Each kind's answers, against the positions that rows read and write, listed one by one."""

import itertools

import pytest

from actors_engine.protocol.cache_kinds import Full, Paging, Window

KINDS = [Full(), Window(1), Window(4), Window(7)]
PAGINGS = [Paging(size, lookahead) for size in (1, 3, 4) for lookahead in (0, 1)]
CASES = list(itertools.product(KINDS, PAGINGS))
LONGEST = 24


def blocks_touched(kind, paging, start, end):
    """By the rows from `start` to `end`, computed in one step."""
    oldest = max(start + 1 - kind.window, 0) if kind.window else 0
    return {position // paging.tokens_per_block for position in range(oldest, end + paging.lookahead)}


@pytest.mark.parametrize(("kind", "paging"), CASES, ids=str)
def test_a_kind_asks_for_the_blocks_that_its_rows_touch(kind, paging):
    touched = [blocks_touched(kind, paging, row, row + 1) for row in range(LONGEST)]
    assert [kind.first_needed_block(paging, row) for row in range(LONGEST)] == [min(blocks) for blocks in touched]
    for rows in range(1, LONGEST + 1):
        assert max(map(len, touched[:rows])) <= kind.most_blocks(paging, rows) <= paging.blocks_written(rows)
    assert kind.most_blocks(paging, LONGEST) == max(map(len, touched))
    assert kind.keeps_all_blocks == all(0 in blocks for blocks in touched)


@pytest.mark.parametrize(("kind", "paging"), [case for case in CASES if case[0].window], ids=str)
def test_a_hit_ends_at_the_last_place_with_a_whole_window_before_it(kind, paging):
    size = paging.tokens_per_block

    def needed_for(end):
        row = end - paging.lookahead
        copied = {end // size} if end % size else set()
        return blocks_touched(kind, paging, row, row) | copied

    for cached in itertools.product([False, True], repeat=5):
        for matched in range(len(cached) * size + 1):
            ends = [*range(0, matched, size), matched]
            longest = max(end for end in ends if all(cached[index] for index in needed_for(end)))
            assert kind.longest_match(paging, matched, cached.__getitem__) == longest


def test_a_window_that_covers_the_longest_sequence_is_full_attention():
    assert [Window(8).within(longest) for longest in (7, 8, 9)] == [Full(), Full(), Window(8)]
