"""The adapters that a stage holds on its device, and which of a step's rows belong to each."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor

from ...protocol.adapters import Adapter, AdapterIndex
from ...protocol.config.lora import LoraOptions
from ..buffers import Buffers
from ..kernels.low_rank import ADAPTER_TILE, AdapterRows, LowRank, as_panels
from ..step.batch import SequenceRows
from .kernels import AdaptedKernels
from .residents import ResidentAdapters


class AdapterSlots:
    """Its tensors never move, and the kernels read all that varies from them. So one recording serves any adapters."""

    def __init__(self, ops: AdaptedKernels, options: LoraOptions, most_rows: int) -> None:
        assert options.lora_cache_dir
        self._ops = ops
        self._folder = options.lora_cache_dir
        self._count = options.max_loras
        self._max_rank = options.max_lora_rank
        self._residents = ResidentAdapters(self._count)

        device = ops.device
        self._slot_size = ops.slot_size(self._max_rank, ops.factor_panel)
        self._factors = device.zeros([max(self._count * self._slot_size, 1)], ops.dtype, huge_pages=True)
        by_target_and_slot = [max(len(ops.targets), 1), self._count]
        self._starts = device.zeros(by_target_and_slot, torch.int64)
        self._ranks = device.zeros(by_target_and_slot, torch.int32)
        self._scales = device.zeros(by_target_and_slot, torch.float32)
        self._order = device.zeros([most_rows], torch.int32)
        self._tiles = device.zeros([self._most_tiles(most_rows), 3], torch.int32)
        self._buffers = Buffers(device, most_rows)
        self._rows = 0  # of the step, with its padding
        ops.adapters = weakref.proxy(self)  # the model may outlive its stage, and must not keep these tensors

    # What the stage calls.

    def join(self, adapter: Adapter) -> None:
        if self._residents.join(adapter) and self._ops.targets:
            self._load(adapter, self._residents.slots[adapter])

    def leave(self, adapter: Adapter) -> None:
        self._residents.leave(adapter)

    def lay_out(self, sequences: Iterable[SequenceRows], padded_rows: int) -> None:
        self._rows = padded_rows
        rows_by_slot = defaultdict[int, list[int]](list)
        for sequence in sequences:
            if adapter := sequence.prompt.adapter:
                rows = range(sequence.first_row, sequence.first_row + sequence.end - sequence.start)
                rows_by_slot[self._residents.slots[adapter]] += rows
        order: list[int] = []
        tiles = []
        for slot, numbers in rows_by_slot.items():
            for at in range(0, len(numbers), ADAPTER_TILE):
                tiles.append((slot, len(order) + at, min(ADAPTER_TILE, len(numbers) - at)))
            order += numbers
        tiles += [(0, 0, 0)] * (self._most_tiles(padded_rows) - len(tiles))
        self._ops.device.writer(self._order)[: len(order)] = order
        self._ops.device.writer(self._tiles)[: len(tiles)] = tiles

    # What the kernels call.

    def add_to(self, out: Tensor, x: Tensor, target: int) -> None:
        assert len(x) == self._rows, "an adapted matrix must get all the rows of a step"
        low_rank = LowRank(
            self._factors, self._starts[target], self._ranks[target], self._scales[target], self._max_rank
        )
        self._ops.add_low_rank(x, low_rank, AdapterRows(self._order, self._tiles[: self._most_tiles(len(x))]), out)

    def gates_and_ups(self, rows: int, width: int) -> Tensor:
        return self._buffers("gates and ups", rows, width)

    def _most_tiles(self, rows: int) -> int:
        """Each adapter has at most one that is not full."""
        return min(rows, rows // ADAPTER_TILE + self._count)

    def _load(self, adapter: Adapter, slot: int) -> None:
        """This rank's share of the factors. They lie end to end, so a small adapter touches little of its slot."""
        ops = self._ops
        index = msgspec.json.decode(adapter.index_file(self._folder).read_bytes(), type=AdapterIndex)
        starts = [0] * len(ops.targets)
        ranks = [0] * len(ops.targets)
        scales = [0.0] * len(ops.targets)
        pieces = []
        first = end = slot * self._slot_size
        # The default backend of safetensors 0.8 leaks two objects for each tensor that it reads.
        with safe_open(adapter.tensor_file(self._folder), "pt", backend="pread") as file:
            for number, (projection, rows, columns) in enumerate(ops.targets):
                if not (names := index.get(projection.name)):
                    continue
                a = file.get_tensor(names.a)[:, columns.start : columns.stop]
                b = file.get_tensor(names.b)[rows]
                starts[number] = end
                ranks[number] = len(a)
                scales[number] = names.scale
                for factor in (a, b):
                    pieces.append(as_panels(factor.to(ops.dtype), ops.factor_panel))
                    end += len(pieces[-1])
        if pieces:  # on a GPU, the copy queues behind the steps that still read the slot's last adapter
            ops.device.enqueue(partial(self._factors[first:end].copy_, torch.cat(pieces)))
        ops.device.writer(self._starts)[:, slot] = starts
        ops.device.writer(self._ranks)[:, slot] = ranks
        ops.device.writer(self._scales)[:, slot] = scales
