"""How the kernels of a recurrent layer find their states, and where they leave them.

For each run, a kernel loads a state, walks the run's rows in order, and stores the state after the rows that ask for
it. It writes nothing else to the pool, so a run that stores nowhere leaves its state as it was.
"""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class StateUnits:
    """One layer's part of every state in the pool. Unit u of state s is at `pages[tables[s, page], offset:]`."""

    pages: Tensor  # [pages, floats] the whole pool, as float32
    tables: Tensor  # [states, pages of a state]
    places: Tensor  # [units, 2] page and offset, through the parts of the layer's `RecurrentState` in order

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, units: slice) -> "StateUnits":
        return replace(self, places=self.places[units])


@dataclass(frozen=True)
class StateRuns:
    """No two runs share a state. Runs of padding come last and have no rows, and rows of padding lie in no run."""

    runs: Tensor  # [runs, 3] first row, number of rows, and the state to start from, or -1 for zeros
    stores: Tensor  # [rows] the state that is to hold what the run has come to after this row, or -1
