"""The size and shape of the KV pool, shared by the runner that holds it and the cache manager that hands it out.

Layers with the same kind of cache form a group. A block is `tokens_per_block` positions of one group's layers, and is
made of pages. All pages have one size, so that memory moves freely between the groups. A drafter's layers are among
them, so whatever shares, saves or moves a block does so for the drafter too.

Pages are the same however the model is divided among ranks. Each rank keeps its own pieces of every page.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from .cache_kinds import CacheKind, Paging
from .config.engine import EngineConfig, KvCacheOptions
from .errors import ConfigError
from .model_info import CachedLayer, ModelInfo
from .parallel import Shard

DEFAULT_MEMORY_FRACTION = 0.5  # of a host's memory, which the engine shares with everything else
DEFAULT_GPU_FRACTION = 0.9  # the rest is for CUDA graphs
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
SHORTEST_SEQUENCE = 2  # one token of prompt, and one of output


class LayerGroup(Struct, frozen=True):
    kind: CacheKind
    layers: tuple[int, ...]
    places: tuple[tuple[int, int], ...]  # of each layer: which of a block's pages, and at which byte
    pages_per_block: int


class PagePiece(Struct, frozen=True):
    """A rank's KV heads of one layer. Offsets and sizes are in bytes."""

    layer: int
    group: int
    page: int  # of the block
    whole_offset: int  # in the whole page, as it passes between servers
    rank_offset: int  # in the part of the page that this rank keeps
    size: int


class KvLayout(Struct, frozen=True, kw_only=True):
    paging: Paging
    groups: tuple[LayerGroup, ...]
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
    def tokens(self) -> int:
        """How many positions the pool holds, of every layer."""
        return self.pages // self.pages_per_block * self.tokens_per_block

    def blocks(self, tokens: int) -> int:
        return self.paging.blocks(tokens)

    def most_pages(self, rows: int) -> int:
        """The most that a sequence holds at once while so many rows are computed, one at a time."""
        return sum(group.kind.most_blocks(self.paging, rows) * group.pages_per_block for group in self.groups)


def plan_layout(model: ModelInfo, config: EngineConfig, free_bytes: int, gpu_bytes: int | None = None) -> KvLayout:
    """Size the pool, on the GPU if there is one. Whatever fits the resulting `max_seq_len` can finish in it."""
    cache = config.kv_cache_config
    max_seq_len = config.max_seq_len or model.max_positions
    groups, page_bytes = _group_layers(model, cache, max_seq_len)
    pages_per_block = sum(group.pages_per_block for group in groups)
    rank_page_bytes = _rank_page_bytes(model, config, groups)
    host_bytes = _host_bytes(cache, rank_page_bytes * pages_per_block, free_bytes)
    if gpu_bytes is None:
        pool_bytes = (free_bytes - host_bytes) * (cache.free_gpu_memory_fraction or DEFAULT_MEMORY_FRACTION)
    else:
        pool_bytes = gpu_bytes * (cache.free_gpu_memory_fraction or DEFAULT_GPU_FRACTION)
    layout = KvLayout(
        paging=Paging(cache.tokens_per_block, lookahead=1 if model.drafter else 0),
        groups=groups,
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
            f"but one of {wanted} needs {_size(layout.most_pages(wanted) * rank_page_bytes)}; "
            f"raise kv_cache_config.{limiting_option}"
            + (" or lower max_seq_len" if longest >= SHORTEST_SEQUENCE else "")
        )
    return structs.replace(layout, max_seq_len=longest)


def pieces(model: ModelInfo, cache: KvCacheOptions, groups: Sequence[LayerGroup], shard: Shard) -> Iterator[PagePiece]:
    """What one rank keeps of each block."""
    whole = model.pool_layers
    narrowed = shard.pool_layers(model)
    drafter_layers = range(len(model.cached_layers), len(whole)) if shard.is_last else ()
    rank_layers = {*map(model.cache_of, shard.stage.of(model.layers)), *drafter_layers}
    for number, group in enumerate(groups):
        used = [0] * group.pages_per_block
        for layer, (page, byte) in zip(group.layers, group.places, strict=True):
            if layer in rank_layers:
                size = _block_bytes(narrowed[layer], model, cache)
                part = shard.tensor.within(_block_bytes(whole[layer], model, cache) // size)
                yield PagePiece(layer, number, page, byte + part.index * size, used[page], size)
                used[page] += size


def _group_layers(model: ModelInfo, cache: KvCacheOptions, max_seq_len: int) -> tuple[tuple[LayerGroup, ...], int]:
    """The groups, and the bytes in a page: the most that divides every group's block, but at least any one layer's.

    Where layers differ in size, such a page may be left partly empty. It is then just the largest layer's size, if
    that wastes less.
    """
    sizes: defaultdict[CacheKind, dict[int, int]] = defaultdict(dict)  # by kind and layer, in bytes for a block
    for number, layer in enumerate(model.pool_layers):
        sizes[layer.kind.within(max_seq_len)][number] = _block_bytes(layer, model, cache)
    common = math.gcd(*(sum(layers.values()) for layers in sizes.values()))
    largest = max(size for layers in sizes.values() for size in layers.values())

    def groups(page_bytes: int) -> tuple[LayerGroup, ...]:
        return tuple(_pack(kind, layers, page_bytes) for kind, layers in sizes.items())

    def block_bytes(page_bytes: int) -> int:
        return page_bytes * sum(group.pages_per_block for group in groups(page_bytes))

    page_bytes = min(max(common, largest), largest, key=block_bytes)
    return groups(page_bytes), page_bytes


def _block_bytes(layer: CachedLayer, model: ModelInfo, cache: KvCacheOptions) -> int:
    dtype = model.dtype if cache.dtype == "auto" else cache.dtype
    return layer.content.width * cache.tokens_per_block * DTYPE_BYTES[dtype]


def _pack(kind: CacheKind, sizes: dict[int, int], page_bytes: int) -> LayerGroup:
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


def _rank_page_bytes(model: ModelInfo, config: EngineConfig, groups: Sequence[LayerGroup]) -> int:
    """The ranks of one pipeline stage keep equally much, so the first of each stage speaks for them."""
    shards = (Shard.of_rank(rank, config) for rank in range(0, config.ranks, config.tensor_parallel_size))
    cache = config.kv_cache_config
    return max(piece.rank_offset + piece.size for shard in shards for piece in pieces(model, cache, groups, shard))


def _longest_sequence(layout: KvLayout) -> int:
    """That can finish in the pool. Its last token is never computed, which leaves that position to a drafter."""

    def pages_for(length: int) -> int:
        return layout.most_pages(layout.paging.rows_within(length))

    return bisect_right(range(1, layout.max_seq_len + 1), layout.pages, key=pages_for)


def _host_bytes(cache: KvCacheOptions, block_bytes: int, free_bytes: int) -> int:
    size = cache.host_cache_size or 0
    if size and not cache.enable_block_reuse:
        raise ConfigError("kv_cache_config.host_cache_size has no use without enable_block_reuse; drop one of the two")
    if size and not block_bytes <= size < free_bytes:
        raise ConfigError(
            f"kv_cache_config.host_cache_size is {_size(size)}; make it at least one block, {_size(block_bytes)}, "
            f"and less than the free memory, {_size(free_bytes)}"
        )
    return size


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count:,} bytes"
