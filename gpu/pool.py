"""The KV pool's memory, and the runner's copy of the block tables."""

import numpy as np
import torch

from ..protocol.layout import KvLayout
from ..protocol.messages import TableEdit
from ..protocol.model import ModelSpec
from .kernels.interface import LayerCache
from .memory import lazy_zeros


class KvPool:
    def __init__(self, spec: ModelSpec, layout: KvLayout, seats: int, dtype: torch.dtype) -> None:
        block, per_page = layout.tokens_per_block, layout.layers_per_page
        shape = layout.pages, per_page, spec.kv_heads, 2, block * spec.head_dim
        self.pages = lazy_zeros(shape, dtype, huge_pages=True)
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
