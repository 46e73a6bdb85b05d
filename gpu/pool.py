"""The KV pool's memory, the host tier's, and the runner's copy of the block tables."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..protocol.config import EngineConfig
from ..protocol.layout import KvLayout
from ..protocol.messages import PageCopy, Swap, TableEdit
from ..protocol.model import ModelSpec
from .kernels.interface import LayerCache
from .memory import lazy_zeros


class KvPool:
    def __init__(self, spec: ModelSpec, layout: KvLayout, config: EngineConfig) -> None:
        dtype = torch.float8_e4m3fn if config.kv_cache_config.dtype == "fp8" else getattr(torch, spec.dtype)
        seats, block = config.max_batch_size + 1, layout.tokens_per_block  # the last seat and page are for padding
        self.pages = lazy_zeros([layout.pages + 1, layout.page_bytes // dtype.itemsize], dtype, huge_pages=True)
        self._bytes = self.pages.view(torch.uint8).numpy()
        self._host = lazy_zeros([max(layout.host_pages, 1), layout.page_bytes], torch.uint8, huge_pages=True).numpy()
        self._tables, caches, owners = [], {}, [owner for owner, _ in spec.cached_layers]
        for group in layout.groups:
            table = lazy_zeros([seats, group.pages_per_block, layout.blocks(layout.max_seq_len)], torch.int32)
            table[-1] = layout.pages
            self._tables.append(table.numpy())
            for layer, (page, byte) in zip(group.layers, group.places, strict=True):
                own = owners[layer]
                shape = (block, own.kv_width) if own.latent else (own.kv_heads, 2, block * own.head_dim)
                pages = self.pages.narrow(1, byte // dtype.itemsize, block * own.kv_width).unflatten(1, shape)
                caches[layer] = LayerCache(pages, table[:, page], block, group.window, first=int(own.reads_states))
        self.layers = [caches[layer] for layer in range(spec.layers)]
        self.draft_layers = [caches[layer] for layer in range(spec.layers, len(caches))]

    def edit(self, seat: int, edit: TableEdit) -> None:
        table = self._tables[edit.group][seat]
        pages = np.reshape(edit.pages, (-1, len(table)))
        table[:, edit.first_block : edit.first_block + len(pages)] = pages.T

    def copy(self, copy: PageCopy) -> None:
        _copy_pages(self._bytes, self._bytes, copy)

    def swap(self, swap: Swap) -> Iterator[None]:
        """Yields after each block. It may run beside a step: no step writes to these pages, and numpy frees the GIL."""
        for source, target, copies in ((self._host, self._bytes, swap.fetches), (self._bytes, self._host, swap.saves)):
            for copy in copies:
                _copy_pages(source, target, copy)
                yield

    def read_pages(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Each page's bytes, valid until the next is asked for. Any thread may call it, beside a step."""
        return (self._bytes[page].data for page in pages)

    def write_pages(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Likewise, a buffer to fill for each page. They are all in the pool once the iterator is exhausted."""
        return self.read_pages(pages)


def _copy_pages(source: NDArray[np.uint8], target: NDArray[np.uint8], copy: PageCopy) -> None:
    for original, page in zip(copy.source, copy.target, strict=True):
        target[page] = source[original]
