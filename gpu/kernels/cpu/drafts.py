"""The bookkeeping of speculation, which lets a step go on without the host knowing how many drafts were accepted."""

from ..interface import BANNED
from .jit import Kernel
from .simd import Ptr, load, store
from .target import LANES


@Kernel
def accept(
    run: int, _: Ptr, sampled: Ptr, slots: Ptr, positions: Ptr, firsts: Ptr, drafts: Ptr, accepted: Ptr,
    tokens: Ptr, tokens_stride: int,
) -> None:  # fmt: skip
    first = firsts[run]
    count = 0
    targets = sampled + first
    drafted = tokens + (slots[first] * tokens_stride + positions[first])
    while count < drafts[run] and targets[count] == drafted[count] and targets[count + 1] >= 0:
        count += 1
    accepted[run] = count
    drafted[count] = max(targets[count], 0)


@Kernel
def advance(row: int, _: Ptr, cursors: Ptr, stride: int, by: Ptr, width: int) -> None:
    for at in range(width):
        cursors[row * stride + at] += by[at]


@Kernel
def copy_rows(move: int, _: Ptr, x: Ptr, x_stride: int, moves: Ptr, out: Ptr, out_stride: int, width: int) -> None:
    source = moves[2 * move]
    target = moves[2 * move + 1]
    if source >= 0:
        for at in range(0, width, LANES):
            store(out + (target * out_stride + at), load(x + (source * x_stride + at), width - at), width - at)


@Kernel
def spread(row: int, _: Ptr, logits: Ptr, known: int, columns: Ptr, out: Ptr, vocab: int) -> None:
    for token in range(vocab):
        out[row * vocab + token] = logits[row * known + columns[token]] if columns[token] >= 0 else BANNED
