"""Ranks that have their own sequences, but share the experts, agree on each step's shapes.

Every rank must join every pass that goes through experts. One that has no rows for a pass runs padding.
"""

from collections.abc import Sequence

import torch

from ..parallel.process_group import ProcessGroup
from .batch import Shape


class Lockstep:
    def __init__(self, group: ProcessGroup, rank: int, ranks: int) -> None:
        """`group` works on the host's memory, so that agreeing never waits for a device."""
        self._group = group
        self._rank = rank
        self._ranks = ranks

    def agree(self, ours: Shape, pads_decode: bool) -> Shape:
        sizes = ours.rows, ours.tiles, ours.sample_rows, ours.sampled_sequences, ours.bucket, ours.draft_depth
        gathered = torch.empty(self._ranks, len(sizes), dtype=torch.int64)
        self._group.all_gather(torch.tensor(sizes), gathered)
        return agreed_shapes([Shape(*sizes) for sizes in gathered.tolist()], pads_decode)[self._rank]


def agreed_shapes(wanted: Sequence[Shape], pads_decode: bool) -> list[Shape]:
    """If all ranks decode, they are padded to one bucket, so that each needs only one recording of that."""
    busy = [shape for shape in wanted if shape.rows]
    if not busy:
        return list(wanted)
    depth = max(shape.draft_depth for shape in busy)
    if pads_decode and all(shape.bucket for shape in busy):
        size = max(shape.sampled_sequences for shape in busy)
        rows = size * max(shape.rows // shape.sampled_sequences for shape in busy)
        shapes = [Shape(rows, size, rows, size, bucket=True)] * len(wanted)
    else:
        shapes = [_with_a_row_for_each_pass(shape, depth) for shape in wanted]
    rank_rows = tuple(shape.rows for shape in shapes)
    rank_sampled = tuple(shape.sampled_sequences for shape in shapes)
    return [shape._replace(draft_depth=depth, rank_rows=rank_rows, rank_sampled=rank_sampled) for shape in shapes]


def _with_a_row_for_each_pass(shape: Shape, draft_depth: int) -> Shape:
    """It is no bucket, since the other ranks' rows are part of its recording."""
    drafts = min(draft_depth, 1)
    return Shape(
        max(shape.rows, 1), max(shape.tiles, 1), max(shape.sample_rows, drafts), max(shape.sampled_sequences, drafts)
    )
