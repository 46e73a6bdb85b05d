"""A rank's part of a checkpoint, which looks like the whole of a narrower model.

Attention is cut by heads and an MLP by its hidden units: the matrices that lead there by rows, and the one that leads
back by columns. So each rank's result is one term of a sum. All that is not named here is held whole by every rank.
"""

import re
from collections.abc import Callable
from typing import Self

from torch import Tensor

from ...protocol.parallel import Cut
from ..kernels.interface import Kernels
from ..weights.stored import Stored
from ..weights.tensors import Weights
from .peers import Peers

WHOLE = Cut()


class Slices(Weights):
    def __init__(self, whole: Weights, kernels: Kernels, peers: Peers, kv_heads: int) -> None:
        self._whole = whole
        self._kernels = kernels
        self.peers = peers
        self._kv_heads = kv_heads
        heads = peers.shard.tensor
        expert = peers.shard.expert_tensor
        self._cuts = {  # of the rows and of the columns; the first that matches
            r"\.experts\.\d+\.(gate_proj|up_proj|w1|w3)\.": (expert, WHOLE),
            r"\.experts\.\d+\.(down_proj|w2)\.": (WHOLE, expert),
            r"\.[kv]_proj\.": (heads.within(kv_heads), WHOLE),
            r"\.(q|q_b|kv_b|gate|up)_proj\.": (heads, WHOLE),
            r"\.(o|down)_proj\.": (WHOLE, heads),
        }

    def __contains__(self, name: str) -> bool:
        return name in self._whole

    def packed_by(self, kernels: Kernels) -> Self:
        return type(self)(self._whole, kernels, self.peers, self._kv_heads)

    def tensor(self, name: str, size: int) -> Tensor:
        rows, columns = self._cuts_of(name)
        own = self._whole.tensor(name, size * rows.count)[_part(rows, size)]
        return own * 0 if columns.index else own  # a bias must count once in the sum

    def matrix(self, name: str, outputs: int, inputs: int) -> Stored:
        rows, columns = self._cuts_of(name)
        whole = self._whole.matrix(name, outputs * rows.count, inputs * columns.count)
        return whole[_part(rows, outputs), _part(columns, inputs)]

    def stack(self, name: str, count: int, outputs: int, inputs: int) -> Callable[[int], Stored]:
        cut = self.peers.shard.expert_tensor
        if name.endswith("down_proj"):
            downs = self._whole.stack(name, count, outputs, inputs * cut.count)
            return lambda at: downs(at)[:, _part(cut, inputs)]
        both = self._whole.stack(name, count, outputs * cut.count, inputs)
        size = outputs // 2
        return lambda at: Stored.cat(both(at)[_part(cut, size)], both(at)[size * cut.count :][_part(cut, size)])

    def _cuts_of(self, name: str) -> tuple[Cut, Cut]:
        return next((cuts for pattern, cuts in self._cuts.items() if re.search(pattern, name)), (WHOLE, WHOLE))


def _part(cut: Cut, size: int) -> slice:
    return slice(cut.index * size, (cut.index + 1) * size)
