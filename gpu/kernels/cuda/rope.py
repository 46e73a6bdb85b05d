"""RoPE, fused with the write to the pool.

A tensor core cannot leave a key out for only some rows of a tile; it multiplies the value by zero. So a value that is
not finite is stored as zero, and its key as NaN: that spoils exactly the rows that see that key.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .chaining import await_earlier_kernels
from .formats import is_finite, narrow, widen


class Paged(NamedTuple):
    """A `LayerCache`, as the kernels take it."""

    pages: tensor
    page_stride: tensor
    tables: tensor
    table_stride: tensor


class Projected(NamedTuple):
    """A step's queries, keys and values before RoPE."""

    qkv: tensor
    qkv_stride: tensor
    rotations: tensor


@triton.jit
def _find_page(cache: Paged, row: tensor, slots: tensor, positions: tensor, BLOCK: constexpr) -> tuple[tensor, tensor]:
    """The row's page, and its position."""
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    page = tl.load(cache.tables + slot.to(tl.int64) * cache.table_stride + position // BLOCK)
    return cache.pages + page.to(tl.int64) * cache.page_stride, position


@triton.jit
def _rotated(
    x: tensor, HEADS: constexpr, rotations: tensor, position: tensor, DIM: constexpr, TURNED: constexpr
) -> tensor:
    """The heads at `x`, with the first TURNED columns of each rotated, and zeros as padding."""
    HALF: constexpr = TURNED // 2
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inside = (heads < HEADS) & (dims < DIM)
    angles = rotations + position.to(tl.int64) * TURNED + dims % HALF
    value = tl.load(x + heads * DIM + dims, inside, other=0.0)
    partner = tl.load(x + heads * DIM + (dims + HALF) % TURNED, inside, other=0.0)
    rotated = value * tl.load(angles) + tl.where(dims < HALF, -partner, partner) * tl.load(angles + HALF)
    if TURNED < DIM:
        rotated = tl.where(dims < TURNED, rotated, value)
    return rotated


@triton.jit
def _put(rotated: tensor, out: tensor, HEADS: constexpr, DIM: constexpr) -> None:
    heads = tl.arange(0, rotated.shape[0])[:, None]
    dims = tl.arange(0, rotated.shape[1])[None, :]
    tl.debug_barrier()  # in place, another thread's partner is about to be overwritten
    tl.store(out + heads * DIM + dims, rotated.to(out.dtype.element_ty), (heads < HEADS) & (dims < DIM))


@triton.jit
def _store(
    keys: tensor, key_places: tensor, KEYS: constexpr, values: tensor, value_places: tensor, VALUES: constexpr
) -> None:
    dtype: constexpr = key_places.dtype.element_ty
    sound = is_finite(widen(narrow(values, dtype), tl.float32))
    keys = tl.where(tl.min(sound.to(tl.int32)) == 1, keys, float("nan"))
    tl.store(key_places, narrow(keys, dtype), tl.arange(0, keys.shape[1])[None, :] < KEYS)
    tl.store(value_places, narrow(tl.where(sound, values, 0.0), dtype), tl.arange(0, values.shape[0]) < VALUES)


@triton.jit
def rotate_and_store_row(
    projected: Projected, rotated: tensor, rotated_stride: tensor, row: tensor, head: tensor, slots: tensor,
    positions: tensor, cache: Paged, KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, TURNED: constexpr,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """For one key head. Its queries go to `rotated`, which may be where they are now."""
    qkv = projected.qkv + tl.cast(row, tl.int64) * projected.qkv_stride
    page, position = _find_page(cache, row, slots, positions, BLOCK)
    dims = tl.arange(0, triton.next_power_of_2(DIM))
    offset = position % BLOCK
    queries = _rotated(qkv + head * GROUP * DIM, GROUP, projected.rotations, position, DIM, TURNED)
    key = _rotated(qkv + (KV_HEADS * GROUP + head) * DIM, 1, projected.rotations, position, DIM, TURNED)
    value = tl.load(qkv + (KV_HEADS * (GROUP + 1) + head) * DIM + dims, dims < DIM, other=0.0)
    _put(queries, rotated + tl.cast(row, tl.int64) * rotated_stride + head * GROUP * DIM, GROUP, DIM)
    keys = page + head * 2 * BLOCK * DIM
    _store(key, keys + dims[None, :] * BLOCK + offset, DIM, value, keys + (BLOCK + offset) * DIM + dims, DIM)


@triton.jit(do_not_specialize=["slots", "positions"])
def rotate_and_store(
    projected: Projected, rotated: tensor, rotated_stride: tensor, slots: tensor, positions: tensor, cache: Paged,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, TURNED: constexpr, BLOCK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, key head)."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0)
    head = tl.program_id(1)
    rotate_and_store_row(
        projected, rotated, rotated_stride, row, head, slots, positions, cache, KV_HEADS, GROUP, DIM, TURNED, BLOCK
    )


@triton.jit(do_not_specialize=["positions"])
def rotate(
    x: tensor, x_stride: tensor, rotations: tensor, positions: tensor, DIM: constexpr, TURNED: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, head)."""
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    head = x + row * x_stride + tl.program_id(1) * DIM
    _put(_rotated(head, 1, rotations, tl.load(positions + row), DIM, TURNED), head, 1, DIM)


@triton.jit(do_not_specialize=["slots", "positions"])
def rotate_and_store_latent(
    rotary: tensor, rotary_stride: tensor, entries: tensor, entries_stride: tensor, rotations: tensor, slots: tensor,
    positions: tensor, cache: Paged, HEADS: constexpr, RANK: constexpr, ROPE: constexpr, BLOCK: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    page, position = _find_page(cache, row, slots, positions, BLOCK)
    queries = rotary + row * rotary_stride
    _put(_rotated(queries, HEADS, rotations, position, ROPE, ROPE), queries, HEADS, ROPE)
    key = _rotated(entries + row * entries_stride + RANK, 1, rotations, position, ROPE, ROPE)
    dims = tl.arange(0, triton.next_power_of_2(RANK))
    entry = page + position % BLOCK * (RANK + ROPE)
    value = tl.load(entries + row * entries_stride + dims, dims < RANK, other=0.0)
    _store(key, entry + RANK + tl.arange(0, key.shape[1])[None, :], ROPE, value, entry + dims, RANK)
