"""Where recurrent states lie in the pool, at the sizes of Qwen3.5-9B."""

from itertools import pairwise

import pytest

from actors_engine import ConfigError
from actors_engine.protocol.cache_kinds import Full, Recurrent, Window
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.layout import pieces, plan_layout
from actors_engine.protocol.model_info import CachedLayer, KeysAndValues, ModelInfo, RecurrentState, StatePart
from actors_engine.protocol.parallel import Shard

MIB = 2**20
PARTS = StatePart(32, 128 * 128, 32), StatePart(16, 384, 16), StatePart(16, 384, 16), StatePart(32, 384, 32)
DELTA_NET = CachedLayer(Recurrent(), RecurrentState(PARTS, input_width=8256))
ATTENTION = CachedLayer(Full(), KeysAndValues(4, 256))
STATE_BYTES = 24 * 4 * sum(part.units * part.size for part in PARTS)


def model(layers=(DELTA_NET, DELTA_NET, DELTA_NET, ATTENTION) * 8):
    sizes = {"vocab_size": 10, "max_positions": 4096, "layers": len(layers)}
    return ModelInfo(family="qwen3_5", dtype="bfloat16", cached_layers=layers, **sizes)


def configured(**options):
    return parse_options(EngineConfig, {"model": "any"}, options)


def overlap(spans):
    """Of (page, offset, size)."""
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in pairwise(sorted(spans)))


@pytest.mark.parametrize(("tp_size", "pp_size"), [(1, 1), (4, 1), (1, 2), (2, 4)])
def test_ranks_divide_a_state_without_overlap_or_much_waste(tp_size, pp_size):
    config = configured(tp_size=tp_size, pp_size=pp_size)
    layout = plan_layout(model(), config, 2**36)
    alone = plan_layout(model(), configured(), 2**36)
    assert (layout.page_bytes, layout.states) == (alone.page_bytes, alone.states)
    assert layout.rank_page_bytes * config.ranks == layout.page_bytes
    assert STATE_BYTES <= layout.pages_per_state * layout.page_bytes < 1.03 * STATE_BYTES

    whole = []
    for rank in range(config.ranks):
        kept = pieces(model(), config.kv_cache_config, layout.groups, layout.states, Shard.of_rank(rank, config))
        units = [piece for piece in kept if piece.group == layout.states.number]
        assert not overlap((unit.rank_page, unit.rank_offset, unit.size) for unit in units)
        assert all(unit.rank_offset + unit.size <= layout.rank_page_bytes for unit in units)
        whole += [(unit.whole_page, unit.whole_offset, unit.size) for unit in units]
    assert not overlap(whole) and sum(size for *_, size in whole) == STATE_BYTES


def test_a_page_holds_a_whole_unit_however_small_the_blocks():
    assert plan_layout(model(), configured(kv_cache_config={"tokens_per_block": 1}), 2**36).page_bytes == 4 * 128 * 128


def test_the_rows_that_are_kept_for_a_replay_come_out_of_the_same_budget():
    drafting = configured(max_batch_size=64, speculative_config={"decoding_type": "NGram", "max_draft_len": 3})
    given_up = plan_layout(model(), configured(), 2**36).pages - plan_layout(model(), drafting, 2**36).pages
    assert given_up == -(-64 * (3 + 1) * 24 * 8256 * 4 // MIB)


@pytest.mark.parametrize(
    ("cache", "complaint"),
    [
        (
            {"max_tokens": 1024},
            r"KV cache \(32.0 MiB\) .* needs 52.0 MiB, of which its recurrent state takes 51.0 MiB, "
            r"as much as 1,632 tokens; raise kv_cache_config.max_tokens$",
        ),
        ({"free_gpu_memory_fraction": 0.0005}, "state takes 51.0 MiB.* raise kv_cache_config.free_gpu_memory_fraction"),
        ({"host_cache_size": 40 * MIB}, "at least one block and one recurrent state, 52.0 MiB"),
    ],
)
def test_a_pool_that_is_too_small_for_one_state_is_refused(cache, complaint):
    with pytest.raises(ConfigError, match=complaint):
        plan_layout(model(), configured(kv_cache_config=cache), 2**36)


def test_a_model_without_attention_is_refused():
    with pytest.raises(ConfigError, match="only recurrent layers"):
        plan_layout(model((DELTA_NET,)), configured(), 2**36)


def test_windows_leave_recurrent_layers_as_they_are():
    kinds = [layer.kind for layer in model((DELTA_NET, ATTENTION)).with_windows([5, 7]).cached_layers]
    assert kinds == [Recurrent(), Window(7)]
