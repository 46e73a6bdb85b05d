"""The size and shape of the KV pool, shared by the runner that holds it and the cache manager that hands it out.

Layers with the same kind of cache form a group. A block is `tokens_per_block` positions of one group's layers, and is
made of pages. All pages have one size, so that memory moves freely between the groups. A drafter's layers are among
them, so whatever shares, saves or moves a block does so for the drafter too.
The state of a sequence's recurrent layers is one more block (see `state_layout.py`).

Pages are the same however the model is divided among ranks. Each rank keeps its own pieces of every page.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from . import state_layout
from .cache_kinds import AttentionKind, Paging, Recurrent
from .config.engine import EngineConfig, KvCacheOptions
from .errors import ConfigError
from .model_info import KeysAndValues, LatentEntry, ModelInfo, RecurrentState
from .parallel import Shard
from .state_layout import StateGroup

DEFAULT_MEMORY_FRACTION = 0.5  # of a host's memory, which the engine shares with everything else
DEFAULT_GPU_FRACTION = 0.9  # the rest is for CUDA graphs
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
UNUSED_PAGE_BYTES = 64  # a runner always has the page for padding, even if no layer writes to it
SHORTEST_SEQUENCE = 2  # one token of prompt, and one of output


class LayerGroup(Struct, frozen=True):
    kind: AttentionKind
    layers: tuple[int, ...]
    places: tuple[tuple[int, int], ...]  # of each layer: which of a block's pages, and at which byte
    pages_per_block: int


class PagePiece(Struct, frozen=True):
    """A rank's KV heads of one layer, or one unit of a recurrent layer's state. Offsets and sizes are in bytes."""

    layer: int
    group: int
    whole_page: int  # of the block, as it passes between servers
    whole_offset: int
    rank_page: int  # and in the parts of the block's pages that this rank keeps
    rank_offset: int
    size: int


class KvLayout(Struct, frozen=True, kw_only=True):
    paging: Paging
    groups: tuple[LayerGroup, ...]  # of attention layers
    states: StateGroup | None = None
    page_bytes: int
    rank_page_bytes: int  # the most of a page that one rank keeps
    pages: int
    host_pages: int
    max_seq_len: int
    tokens_per_step: int

    @property
    def tokens_per_block(self) -> int:
        return self.paging.tokens_per_block

    @property
    def pages_per_block(self) -> int:
        """For one block of every group."""
        return sum(group.pages_per_block for group in self.groups)

    @property
    def pages_per_state(self) -> int:
        return self.states.pages_per_state if self.states else 0

    @property
    def block_sizes(self) -> list[int]:
        """In pages, by the number of the group."""
        sizes = [group.pages_per_block for group in self.groups]
        return [*sizes, self.pages_per_state] if self.states else sizes

    @property
    def tokens(self) -> int:
        """How many positions the pool holds, of every layer."""
        return self.blocks_in(self.pages) * self.tokens_per_block

    def blocks_in(self, pages: int) -> int:
        """Each with all the groups' layers."""
        return pages // self.pages_per_block if self.groups else 0

    @property
    def state_tokens(self) -> int:
        """For a model with recurrent layers: how many positions would fit into the pages of one state."""
        return -(-self.pages_per_state // self.pages_per_block) * self.tokens_per_block

    def blocks(self, tokens: int) -> int:
        return self.paging.blocks(tokens)

    def most_pages(self, rows: int) -> int:
        """The most that a sequence holds at once while so many rows are computed, one at a time."""
        pages = sum(group.kind.most_blocks(self.paging, rows) * group.pages_per_block for group in self.groups)
        return pages + self.pages_per_state


def plan_layout(model: ModelInfo, config: EngineConfig, free_bytes: int, gpu_bytes: int | None = None) -> KvLayout:
    """Size the pool, on the GPU if there is one. Whatever fits the resulting `max_seq_len` can finish in it."""
    cache = config.kv_cache_config
    max_seq_len = config.max_seq_len or model.max_positions
    if model.is_encoder:
        return _without_a_pool(config, max_seq_len, on_gpu=gpu_bytes is not None)
    units = state_layout.units_of(model, Shard())
    groups, page_bytes = _group_layers(model, cache, max_seq_len, [unit.size for unit in units])
    pages_per_block = sum(group.pages_per_block for group in groups)
    states = None
    pages_per_state = 0
    if units:
        pages_per_state = state_layout.pages_for(units, page_bytes)
        most_drafts = config.speculative_config.most_drafts
        states = StateGroup(len(groups), pages_per_state, replayed_rows=most_drafts and most_drafts + 1)
    rank_page_bytes = _rank_page_bytes(model, config, groups, states)
    host_bytes = _host_bytes(cache, rank_page_bytes * pages_per_block, rank_page_bytes * pages_per_state, free_bytes)
    if gpu_bytes is None:
        pool_bytes = (free_bytes - host_bytes) * (cache.free_gpu_memory_fraction or DEFAULT_MEMORY_FRACTION)
    else:
        pool_bytes = gpu_bytes * (cache.free_gpu_memory_fraction or DEFAULT_GPU_FRACTION)
    if states:
        pool_bytes -= _replay_bytes(model, config, states, pages_per_state * rank_page_bytes, pool_bytes)
    layout = KvLayout(
        paging=Paging(cache.tokens_per_block, lookahead=1 if model.drafter else 0),
        groups=groups,
        states=states,
        page_bytes=page_bytes,
        rank_page_bytes=rank_page_bytes,
        pages=int(pool_bytes) // rank_page_bytes,
        host_pages=host_bytes // rank_page_bytes,
        max_seq_len=max_seq_len,
        tokens_per_step=config.tokens_per_step(on_gpu=gpu_bytes is not None),
    )
    limiting_option = "free_gpu_memory_fraction"
    if cache.max_tokens and (pages := layout.blocks(cache.max_tokens) * pages_per_block) <= layout.pages:
        layout = structs.replace(layout, pages=pages)
        limiting_option = "max_tokens"

    longest = _longest_sequence(layout)
    wanted = config.max_seq_len or SHORTEST_SEQUENCE
    if longest < wanted:
        raise ConfigError(
            f"the KV cache ({_size(layout.pages * rank_page_bytes)}) holds a sequence of {longest} tokens, "
            f"but one of {wanted} needs {_size(layout.most_pages(wanted) * rank_page_bytes)}{_state_share(layout)}; "
            f"raise kv_cache_config.{limiting_option}"
            + (" or lower max_seq_len" if longest >= SHORTEST_SEQUENCE else "")
        )
    return structs.replace(layout, max_seq_len=longest)


def _without_a_pool(config: EngineConfig, max_seq_len: int, on_gpu: bool) -> KvLayout:
    """An encoder needs no pages, but a step that holds a whole input."""
    return KvLayout(
        paging=Paging(config.kv_cache_config.tokens_per_block),
        groups=(),
        page_bytes=UNUSED_PAGE_BYTES,
        rank_page_bytes=UNUSED_PAGE_BYTES,
        pages=0,
        host_pages=0,
        max_seq_len=max_seq_len,
        tokens_per_step=config.max_num_tokens or max(config.tokens_per_step(on_gpu), max_seq_len),
    )


def pieces(
    model: ModelInfo, cache: KvCacheOptions, groups: Sequence[LayerGroup], states: StateGroup | None, shard: Shard
) -> Iterator[PagePiece]:
    """What one rank keeps of each block. A recurrent layer's units come in the order in which it numbers them."""
    layers = _attention_layers(model)
    kept = shard.kept_layers(model)
    for number, group in enumerate(groups):
        used = [0] * group.pages_per_block
        for layer, (page, byte) in zip(group.layers, group.places, strict=True):
            if cut := kept.get(layer):
                _, whole = layers[layer]
                size = _block_bytes(whole.on_one_of(cut.count), model, cache)
                part = cut.within(_block_bytes(whole, model, cache) // size)
                yield PagePiece(layer, number, page, byte + part.index * size, page, used[page], size)
                used[page] += size
    if states:
        units = state_layout.units_of(model, shard)
        whole_places = state_layout.place_units(state_layout.units_of(model, Shard()), states.pages_per_state)
        rank_places = state_layout.place_units(units, states.pages_per_state)
        for unit in units:
            yield PagePiece(unit.layer, states.number, *whole_places[unit], *rank_places[unit], unit.size)


def _attention_layers(model: ModelInfo) -> dict[int, tuple[AttentionKind, KeysAndValues | LatentEntry]]:
    """By their numbers among the model's `pool_layers`."""
    return {
        number: (layer.kind, layer.content)
        for number, layer in enumerate(model.pool_layers)
        if not isinstance(layer.kind, Recurrent) and not isinstance(layer.content, RecurrentState)
    }


def _group_layers(
    model: ModelInfo, cache: KvCacheOptions, max_seq_len: int, unit_sizes: Sequence[int]
) -> tuple[tuple[LayerGroup, ...], int]:
    """The groups, and the bytes in a page: the most that divides every group's block, but at least any one layer's.

    Where layers differ in size, such a page may be left partly empty. It is then just the largest layer's size, if
    that wastes less. A page must also hold any one unit of a recurrent state.
    """
    sizes: defaultdict[AttentionKind, dict[int, int]] = defaultdict(dict)  # by kind and layer, in bytes for a block
    for number, (kind, content) in _attention_layers(model).items():
        sizes[kind.within(max_seq_len)][number] = _block_bytes(content, model, cache)
    if unit_sizes and not sizes:
        raise ConfigError(f"this {model.family} model has only recurrent layers; use one that also has attention")
    common = math.gcd(*(sum(layers.values()) for layers in sizes.values()))
    largest = max(size for layers in sizes.values() for size in layers.values())

    def groups(page_bytes: int) -> tuple[LayerGroup, ...]:
        return tuple(_pack(kind, layers, page_bytes) for kind, layers in sizes.items())

    def block_bytes(page_bytes: int) -> int:
        return page_bytes * sum(group.pages_per_block for group in groups(page_bytes))

    choices = [max(common, largest), largest]
    if unit_sizes:
        choices = [state_layout.aligned(max(choice, *unit_sizes)) for choice in choices]
    page_bytes = min(choices, key=block_bytes)
    return groups(page_bytes), page_bytes


def _block_bytes(content: KeysAndValues | LatentEntry, model: ModelInfo, cache: KvCacheOptions) -> int:
    dtype = model.dtype if cache.dtype == "auto" else cache.dtype
    return content.width * cache.tokens_per_block * DTYPE_BYTES[dtype]


def _pack(kind: AttentionKind, sizes: dict[int, int], page_bytes: int) -> LayerGroup:
    """Layers of one size fill their pages exactly. Those that differ, as a drafter's may, can leave a rest."""
    places = []
    page = 0
    used = 0
    for size in sizes.values():
        if used + size > page_bytes:
            page += 1
            used = 0
        places.append((page, used))
        used += size
    return LayerGroup(kind, tuple(sizes), tuple(places), page + 1)


def _first_ranks(config: EngineConfig) -> list[Shard]:
    """The ranks of one pipeline stage keep equally much, so the first of each stage speaks for them."""
    return [Shard.of_rank(rank, config) for rank in range(0, config.ranks, config.tensor_parallel_size)]


def _rank_page_bytes(
    model: ModelInfo, config: EngineConfig, groups: Sequence[LayerGroup], states: StateGroup | None
) -> int:
    cache = config.kv_cache_config
    kept = (piece for shard in _first_ranks(config) for piece in pieces(model, cache, groups, states, shard))
    size = max(piece.rank_offset + piece.size for piece in kept)
    return state_layout.aligned(size) if states else size


def _replay_bytes(model: ModelInfo, config: EngineConfig, states: StateGroup, state_bytes: int, budget: float) -> float:
    """What the runner keeps beside the pool for each sequence that can run, in order to replay accepted drafts."""
    each = max(state_layout.replay_bytes(model, states, shard) for shard in _first_ranks(config))
    return each * min(config.max_batch_size, budget / (state_bytes + each))


def _longest_sequence(layout: KvLayout) -> int:
    """That can finish in the pool. Its last token is never computed, which leaves that position to a drafter."""

    def pages_for(length: int) -> int:
        return layout.most_pages(layout.paging.rows_within(length))

    return bisect_right(range(1, layout.max_seq_len + 1), layout.pages, key=pages_for)


def _host_bytes(cache: KvCacheOptions, block_bytes: int, state_bytes: int, free_bytes: int) -> int:
    size = cache.host_cache_size or 0
    if size and not cache.enable_block_reuse:
        raise ConfigError("kv_cache_config.host_cache_size has no use without enable_block_reuse; drop one of the two")
    if size and not block_bytes + state_bytes <= size < free_bytes:
        least = "one block and one recurrent state" if state_bytes else "one block"
        raise ConfigError(
            f"kv_cache_config.host_cache_size is {_size(size)}; "
            f"make it at least {least}, {_size(block_bytes + state_bytes)}, "
            f"and less than the free memory, {_size(free_bytes)}"
        )
    return size


def _state_share(layout: KvLayout) -> str:
    """The part of an error message that says why even a short sequence needs much."""
    if not layout.states:
        return ""
    size = _size(layout.pages_per_state * layout.rank_page_bytes)
    return f", of which its recurrent state takes {size}, as much as {layout.state_tokens:,} tokens"


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"
