"""The KV pool's memory, the host tier's, and the runner's copy of the block tables."""

from collections.abc import Iterator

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
        seats = config.max_batch_size
        block, per_page = layout.tokens_per_block, layout.layers_per_page
        layer_shape = (block, spec.kv_width) if spec.latent else (spec.kv_heads, 2, block * spec.head_dim)
        self.pages = lazy_zeros([layout.pages, per_page, *layer_shape], dtype, huge_pages=True)
        self._bytes = self.pages.view(torch.uint8).flatten(1).numpy()
        self._host = lazy_zeros([max(layout.host_pages, 1), layout.page_bytes], torch.uint8, huge_pages=True).numpy()
        blocks = layout.blocks(layout.max_seq_len)
        tables = [lazy_zeros([seats, group.pages_per_block, blocks], torch.int32) for group in layout.groups]
        self._tables = [table.numpy() for table in tables]
        caches = {
            layer: LayerCache(self.pages[:, index % per_page], table[:, index // per_page], block, group.window)
            for group, table in zip(layout.groups, tables, strict=True)
            for index, layer in enumerate(group.layers)
        }
        self.layers = [caches[layer] for layer in range(spec.layers)]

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


def _copy_pages(source: NDArray[np.uint8], target: NDArray[np.uint8], copy: PageCopy) -> None:
    for original, page in zip(copy.source, copy.target, strict=True):
        target[page] = source[original]
