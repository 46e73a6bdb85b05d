"""The arithmetic of the KV pool, shared by the runner that holds it and the cache manager that hands it out.

Layers with the same attention window form a group. A block is `tokens_per_block` positions of one group's layers,
and is made of pages. All pages have one size, so that memory moves freely between the groups.
"""

import math
from bisect import bisect_right

from msgspec import Struct, structs

from .config import EngineConfig, KvCacheConfig
from .errors import ConfigError
from .model import ModelSpec

DEFAULT_MEMORY_FRACTION = 0.5  # of a host's memory, which the engine shares with everything else
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}


class Group(Struct, frozen=True):
    window: int | None
    layers: tuple[int, ...]
    pages_per_block: int


class KvLayout(Struct, frozen=True, kw_only=True):
    tokens_per_block: int
    groups: tuple[Group, ...]
    page_bytes: int
    pages: int
    host_pages: int
    max_seq_len: int

    @property
    def layers_per_page(self) -> int:
        return len(self.groups[0].layers) // self.groups[0].pages_per_block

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
        """The most pages that a sequence holds on its way to this length, if it goes one token at a time."""
        blocks = min(self.blocks(length), self.blocks(group.window - 1) + 1) if group.window else self.blocks(length)
        return blocks * group.pages_per_block

    def need(self, length: int) -> int:
        return sum(self.group_need(group, length) for group in self.groups)


def plan_layout(model: ModelSpec, config: EngineConfig, free_bytes: int) -> KvLayout:
    """Size the pool. Whatever is no longer than the resulting `max_seq_len` can finish in it."""
    cache = config.kv_cache_config
    longest = config.max_seq_len or model.max_positions
    windows = [window if window and window < longest else None for window in model.windows]
    layers = {window: tuple(i for i, own in enumerate(windows) if own == window) for window in windows}
    per_page = math.gcd(*map(len, layers.values()))
    value_bytes = DTYPE_BYTES[model.dtype if cache.dtype == "auto" else cache.dtype]
    page_bytes = per_page * model.kv_width * cache.tokens_per_block * value_bytes
    host_bytes = _host_bytes(cache, page_bytes * model.layers // per_page, free_bytes)
    fraction = cache.free_gpu_memory_fraction or DEFAULT_MEMORY_FRACTION
    layout = KvLayout(
        tokens_per_block=cache.tokens_per_block,
        groups=tuple(Group(window, members, len(members) // per_page) for window, members in layers.items()),
        page_bytes=page_bytes,
        pages=int((free_bytes - host_bytes) * fraction) // page_bytes,
        host_pages=host_bytes // page_bytes,
        max_seq_len=longest,
    )
    limit = "free_gpu_memory_fraction"
    if cache.max_tokens and (pages := layout.blocks(cache.max_tokens) * model.layers // per_page) <= layout.pages:
        layout, limit = structs.replace(layout, pages=pages), "max_tokens"

    fits = bisect_right(range(1, longest + 1), layout.pages, key=layout.need)
    if fits < (config.max_seq_len or 2):
        wanted = config.max_seq_len or 2
        raise ConfigError(
            f"the KV cache ({_size(layout.pages * page_bytes)}) holds a sequence of {fits} tokens, but one of {wanted} "
            f"needs {_size(layout.need(wanted) * page_bytes)}; raise kv_cache_config.{limit}"
            + (" or lower max_seq_len" if fits >= 2 else "")
        )
    return structs.replace(layout, max_seq_len=fits)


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
