"""RoPE, fused with the write to the pool.

A tensor core cannot leave a slot out for only some rows of a tile; it multiplies the value by zero. So a value that is
not finite is stored as zero, and its key as NaN: that spoils exactly the rows that see the slot.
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


@triton.jit
def _slot(cache: Paged, seats: tensor, positions: tensor, BLOCK: constexpr) -> tuple[tensor, tensor]:
    """The page of this program's row, and its position."""
    seat, position = tl.load(seats + tl.program_id(0)), tl.load(positions + tl.program_id(0))
    page = tl.load(cache.tables + seat.to(tl.int64) * cache.table_stride + position // BLOCK)
    return cache.pages + page.to(tl.int64) * cache.page_stride, position


@triton.jit
def _rotate(x: tensor, HEADS: constexpr, rotations: tensor, position: tensor, DIM: constexpr) -> tensor:
    """In place. Returns the heads, with zeros as padding."""
    HALF: constexpr = DIM // 2
    heads, dims = (
        tl.arange(0, triton.next_power_of_2(HEADS))[:, None],
        tl.arange(0, triton.next_power_of_2(DIM))[None, :],
    )
    inside, angles = (heads < HEADS) & (dims < DIM), rotations + position.to(tl.int64) * DIM + dims % HALF
    own = tl.load(x + heads * DIM + dims, inside, other=0.0)
    partner = tl.load(x + heads * DIM + (dims + HALF) % DIM, inside, other=0.0)
    rotated = own * tl.load(angles) + tl.where(dims < HALF, -partner, partner) * tl.load(angles + HALF)
    tl.debug_barrier()  # another thread's partner is about to be overwritten
    tl.store(x + heads * DIM + dims, rotated, inside)
    return rotated


@triton.jit
def _store(
    keys: tensor, key_places: tensor, KEYS: constexpr, values: tensor, value_places: tensor, VALUES: constexpr
) -> None:
    dtype: constexpr = key_places.dtype.element_ty
    sound = is_finite(widen(narrow(values, dtype), tl.float32))
    keys = tl.where(tl.min(sound.to(tl.int32)) == 1, keys, float("nan"))
    tl.store(key_places, narrow(keys, dtype), tl.arange(0, keys.shape[1])[None, :] < KEYS)
    tl.store(value_places, narrow(tl.where(sound, values, 0.0), dtype), tl.arange(0, values.shape[0]) < VALUES)


@triton.jit(do_not_specialize=["seats", "positions"])
def rotate_and_store(
    qkv: tensor, stride: tensor, rotations: tensor, seats: tensor, positions: tensor, cache: Paged,
    KV_HEADS: constexpr, GROUP: constexpr, DIM: constexpr, BLOCK: constexpr, CHAINED: constexpr,
) -> None:  # fmt: skip
    """The grid is (row, key head)."""
    await_earlier_kernels(CHAINED)
    row, head = qkv + tl.program_id(0).to(tl.int64) * stride, tl.program_id(1)
    page, position = _slot(cache, seats, positions, BLOCK)
    _rotate(row + head * GROUP * DIM, GROUP, rotations, position, DIM)
    key = _rotate(row + (KV_HEADS * GROUP + head) * DIM, 1, rotations, position, DIM)
    dims, slot = tl.arange(0, triton.next_power_of_2(DIM)), position % BLOCK
    value = tl.load(row + (KV_HEADS * (GROUP + 1) + head) * DIM + dims, dims < DIM, other=0.0)
    keys = page + head * 2 * BLOCK * DIM
    _store(key, keys + dims[None, :] * BLOCK + slot, DIM, value, keys + (BLOCK + slot) * DIM + dims, DIM)


@triton.jit(do_not_specialize=["seats", "positions"])
def rotate_and_store_latent(
    rotary: tensor, rotary_stride: tensor, entries: tensor, entries_stride: tensor, rotations: tensor, seats: tensor,
    positions: tensor, cache: Paged, HEADS: constexpr, RANK: constexpr, ROPE: constexpr, BLOCK: constexpr,
    CHAINED: constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    page, position = _slot(cache, seats, positions, BLOCK)
    _rotate(rotary + row * rotary_stride, HEADS, rotations, position, ROPE)
    key = _rotate(entries + row * entries_stride + RANK, 1, rotations, position, ROPE)
    dims, slot = tl.arange(0, triton.next_power_of_2(RANK)), page + position % BLOCK * (RANK + ROPE)
    value = tl.load(entries + row * entries_stride + dims, dims < RANK, other=0.0)
    _store(key, slot + RANK + tl.arange(0, key.shape[1])[None, :], ROPE, value, slot + dims, RANK)
