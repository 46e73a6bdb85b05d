"""The arithmetic of the KV pool, shared by the runner that holds it and the cache manager that hands it out.

Layers with the same attention window form a group. A block is `tokens_per_block` positions of one group's layers,
and is made of pages. All pages have one size, so that memory moves freely between the groups. A drafter's layers
are among them, so whatever shares, saves or moves a block does so for the drafter too.

Pages are the same however the model is divided among ranks. Each rank keeps its own pieces of every page.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from .config.engine import EngineConfig, KvCacheConfig
from .errors import ConfigError
from .model import ModelSpec
from .parallel import Shard

DEFAULT_MEMORY_FRACTION = 0.5  # of a host's memory, which the engine shares with everything else
DEFAULT_GPU_FRACTION = 0.9  # the rest is for CUDA graphs
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}


class Group(Struct, frozen=True):
    window: int | None
    layers: tuple[int, ...]
    places: tuple[tuple[int, int], ...]  # of each layer: which of a block's pages, and at which byte
    pages_per_block: int


class Piece(Struct, frozen=True):
    """A rank's KV heads of one layer. Places and sizes are in bytes."""

    layer: int
    group: int
    page: int  # of the block
    in_whole: int
    in_own: int
    size: int


class KvLayout(Struct, frozen=True, kw_only=True):
    tokens_per_block: int
    groups: tuple[Group, ...]
    page_bytes: int
    rank_page_bytes: int  # the most of a page that one rank keeps
    pages: int
    host_pages: int
    max_seq_len: int
    tokens_per_step: int
    lookahead: int  # 1 if a model drafts: with each row, it fills its own slot at the position after

    @property
    def pages_per_block(self) -> int:
        """For one block of every group."""
        return sum(group.pages_per_block for group in self.groups)

    @property
    def tokens(self) -> int:
        """How many positions the pool holds, of every layer."""
        return self.pages // self.pages_per_block * self.tokens_per_block

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def first_block(self, group: Group, position: int) -> int:
        """The oldest block that the token at this position sees."""
        return max(position + 1 - group.window, 0) // self.tokens_per_block if group.window else 0

    def group_need(self, group: Group, length: int) -> int:
        """The most pages that a sequence holds while so many positions are computed, one at a time."""
        blocks = self.blocks(length + self.lookahead)
        if group.window:
            blocks = min(blocks, self.blocks(group.window - 1 + self.lookahead) + 1)
        return blocks * group.pages_per_block

    def need(self, length: int) -> int:
        return sum(self.group_need(group, length) for group in self.groups)


def plan_layout(model: ModelSpec, config: EngineConfig, free_bytes: int, gpu_bytes: int | None = None) -> KvLayout:
    """Size the pool, on the GPU if there is one. Whatever fits the resulting `max_seq_len` can finish in it."""
    cache = config.kv_cache_config
    longest = config.max_seq_len or model.max_positions
    sizes: defaultdict[int | None, dict[int, int]] = defaultdict(dict)  # by window and layer, in bytes for a block
    for layer, (owner, window) in enumerate(model.cached_layers):
        sizes[window if window and window < longest else None][layer] = _block_bytes(owner, cache)
    common = math.gcd(*(sum(layers.values()) for layers in sizes.values()))
    page_bytes = max(common, *(size for layers in sizes.values() for size in layers.values()))
    groups = tuple(_pack(window, layers, page_bytes) for window, layers in sizes.items())
    pages_per_block = sum(group.pages_per_block for group in groups)
    firsts = (Shard.of_rank(rank, config) for rank in range(0, config.ranks, config.tensor_parallel_size))
    own_bytes = max(piece.in_own + piece.size for shard in firsts for piece in pieces(model, cache, groups, shard))
    host_bytes = _host_bytes(cache, own_bytes * pages_per_block, free_bytes)
    room, usual = (
        (free_bytes - host_bytes, DEFAULT_MEMORY_FRACTION) if gpu_bytes is None else (gpu_bytes, DEFAULT_GPU_FRACTION)
    )
    layout = KvLayout(
        tokens_per_block=cache.tokens_per_block,
        groups=groups,
        page_bytes=page_bytes,
        rank_page_bytes=own_bytes,
        pages=int(room * (cache.free_gpu_memory_fraction or usual)) // own_bytes,
        host_pages=host_bytes // own_bytes,
        max_seq_len=longest,
        tokens_per_step=config.tokens_per_step(on_gpu=gpu_bytes is not None),
        lookahead=int(bool(model.drafter)),
    )
    limit = "free_gpu_memory_fraction"
    if cache.max_tokens and (pages := layout.blocks(cache.max_tokens) * pages_per_block) <= layout.pages:
        layout = structs.replace(layout, pages=pages)
        limit = "max_tokens"

    # A sequence's last token is never computed, which leaves its slot to the drafter.
    fits = bisect_right(range(1, longest + 1), layout.pages, key=lambda length: layout.need(length - layout.lookahead))
    if fits < (config.max_seq_len or 2):
        wanted = config.max_seq_len or 2
        raise ConfigError(
            f"the KV cache ({_size(layout.pages * own_bytes)}) holds a sequence of {fits} tokens, but one of {wanted} "
            f"needs {_size(layout.need(wanted) * own_bytes)}; raise kv_cache_config.{limit}"
            + (" or lower max_seq_len" if fits >= 2 else "")
        )
    return structs.replace(layout, max_seq_len=fits)


def pieces(model: ModelSpec, cache: KvCacheConfig, groups: Sequence[Group], shard: Shard) -> Iterator[Piece]:
    whole = model.cached_layers
    narrowed = shard.narrow(model).cached_layers
    own = {*shard.stage.of(model.layers), *range(model.layers, len(whole) if shard.is_last else 0)}
    for number, group in enumerate(groups):
        used = [0] * group.pages_per_block
        for layer, (page, byte) in zip(group.layers, group.places, strict=True):
            if layer in own:
                size = _block_bytes(narrowed[layer][0], cache)
                part = shard.tensor.within(_block_bytes(whole[layer][0], cache) // size)
                yield Piece(layer, number, page, byte + part.index * size, used[page], size)
                used[page] += size


def _block_bytes(model: ModelSpec, cache: KvCacheConfig) -> int:
    """Of one layer."""
    return model.kv_width * cache.tokens_per_block * DTYPE_BYTES[model.dtype if cache.dtype == "auto" else cache.dtype]


def _pack(window: int | None, sizes: dict[int, int], page_bytes: int) -> Group:
    """Layers of one size fill their pages exactly. A drafter's may differ, and leave a rest."""
    places = []
    page = 0
    used = 0
    for size in sizes.values():
        if used + size > page_bytes:
            page = page + 1
            used = 0
        places.append((page, used))
        used += size
    return Group(window, tuple(sizes), tuple(places), page + 1)


def _host_bytes(cache: KvCacheConfig, block_bytes: int, free_bytes: int) -> int:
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
