"""The operands of `Kernels.add_low_rank`, which computes what LoRA adapters add to a matrix's product."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

ADAPTER_TILE = 16  # rows


@dataclass(frozen=True)
class LowRank:
    """For one matrix, the two factors of the adapter in each slot: `a` is [rank, inputs] and `b` is [outputs, rank]."""

    factors: Tensor  # of all slots and matrices, in one dimension and in the weights' dtype
    starts: Tensor  # [slots] int64, where `a` begins among them; `b` follows it, and both are laid out by `as_panels`
    ranks: Tensor  # [slots] 0 if the adapter leaves this matrix alone
    scales: Tensor  # [slots]
    max_rank: int


@dataclass(frozen=True)
class AdapterRows:
    """Those rows of a step that have an adapter, grouped by it."""

    order: Tensor  # [rows] their numbers
    tiles: Tensor  # [tiles, 3] slot, first place in `order` and length, which is at most ADAPTER_TILE and may be 0


def padded(outputs: int, panel: int) -> int:
    return -(-outputs // panel) * panel


def as_panels(factor: Tensor, panel: int) -> Tensor:
    """[outputs, inputs] as [panels, inputs, panel], padded with zeros and flattened."""
    whole = functional.pad(factor, (0, 0, 0, -len(factor) % panel))
    return whole.view(-1, panel, factor.shape[1]).mT.flatten()


def from_panels(panels: Tensor, outputs: int, inputs: int, panel: int) -> Tensor:
    """The factor with which `panels` begins."""
    return panels[: padded(outputs, panel) * inputs].view(-1, inputs, panel).mT.flatten(0, 1)[:outputs]
