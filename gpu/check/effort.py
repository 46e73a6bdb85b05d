"""How much work a check does."""

from typing import NamedTuple


class Effort(NamedTuple):
    batch_sizes: tuple[int, ...]  # a row alone is compared with the same row in a batch of each
    context: int  # of the sequence that attention is checked on
    window: int  # stands for a model's own, which that context may never reach
    neighbours: int  # other sequences in the same step


# The batch sizes reach every tile of the matmul, and fill none exactly.
ON_A_CPU = Effort(batch_sizes=(2, 17, 40, 100, 300, 1000), context=800, window=300, neighbours=8)
# A GPU shares a context out in 16 splits, 256 positions at a time. This one goes round them more than once.
ON_A_GPU = Effort(batch_sizes=(2, 17, 40, 100, 300, 1000, 2100), context=4500, window=300, neighbours=70)
AT_THE_FIRST_START = Effort(batch_sizes=(17, 40, 100, 300, 1000), context=800, window=300, neighbours=40)
