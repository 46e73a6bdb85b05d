"""The KV pool's memory, the host tier's, and the runner's copy of the block tables."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..protocol.config import EngineConfig
from ..protocol.layout import KvLayout
from ..protocol.messages import PageCopy, Swap, TableEdit
from ..protocol.model import ModelSpec
from .device import Device
from .kernels.interface import LayerCache


class KvPool:
    def __init__(self, device: Device, spec: ModelSpec, layout: KvLayout, config: EngineConfig) -> None:
        dtype = torch.float8_e4m3fn if config.kv_cache_config.dtype == "fp8" else getattr(torch, spec.dtype)
        seats, block = config.max_batch_size + 1, layout.tokens_per_block  # the last seat and page are for padding
        self.pages = device.zeros([layout.pages + 1, layout.page_bytes // dtype.itemsize], dtype, huge_pages=True)
        self._device, self._bytes = device, self.pages.view(torch.uint8)
        self._host = (
            device.staging(layout.host_pages, layout.page_bytes) if layout.host_pages else np.empty(0, np.uint8)
        )
        self._tables, caches, owners = [], {}, [owner for owner, _ in spec.cached_layers]
        for group in layout.groups:
            table = device.zeros([seats, group.pages_per_block, layout.blocks(layout.max_seq_len)], torch.int32)
            table[-1] = layout.pages
            self._tables.append((device.writer(table.transpose(1, 2)), group.pages_per_block))
            for layer, (page, byte) in zip(group.layers, group.places, strict=True):
                own = owners[layer]
                shape = (block, own.kv_width) if own.latent else (own.kv_heads, 2, block * own.head_dim)
                pages = self.pages.narrow(1, byte // dtype.itemsize, block * own.kv_width).unflatten(1, shape)
                caches[layer] = LayerCache(pages, table[:, page], block, group.window, first=int(own.reads_states))
        self.layers = [caches[layer] for layer in range(spec.layers)]
        self.draft_layers = [caches[layer] for layer in range(spec.layers, len(caches))]

    def edit(self, seat: int, edit: TableEdit) -> None:
        table, pages_per_block = self._tables[edit.group]
        pages = np.reshape(edit.pages, (-1, pages_per_block))
        table[seat, edit.first_block : edit.first_block + len(pages)] = pages

    def copy(self, copy: PageCopy) -> None:
        """In its turn among the step's kernels."""
        for source, target in zip(copy.source, copy.target, strict=True):
            self._bytes[target].copy_(self._bytes[source])

    # The rest may run on any thread, beside a step that writes to none of its pages.

    def swap(self, swap: Swap) -> Iterator[None]:
        """Yields after each block."""
        for source, target, copies in ((self._host, self._bytes, swap.fetches), (self._bytes, self._host, swap.saves)):
            for copy in copies:
                self._device.move([source[page] for page in copy.source], [target[page] for page in copy.target])
                yield

    def read_pages(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Each page's bytes, valid until the next is asked for."""
        return self._device.visit((self._bytes[page] for page in pages), writing=False)

    def write_pages(self, pages: Sequence[int]) -> Iterator[memoryview]:
        """Likewise, a buffer to fill for each page. They are all in the pool once the iterator is exhausted."""
        return self._device.visit((self._bytes[page] for page in pages), writing=True)
