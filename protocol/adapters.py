"""LoRA adapters, as the front process hands them to the runner.

The front process checks an adapter, and keeps a copy of it in a folder of its own. A request names that copy by its
digest, so neither a later change of the user's files nor a new adapter of the same name can reach it.
"""

from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct


class Adapter(Struct, frozen=True, array_like=True, weakref=True):
    """The front process keeps the copy for as long as anything refers to this object."""

    digest: Annotated[str, Meta(pattern="^[0-9a-f]+$")]  # of the tensors and of their scales

    def tensor_file(self, folder: str | Path) -> Path:
        return Path(folder, f"{self.digest}.safetensors")

    def index_file(self, folder: str | Path) -> Path:
        """It holds an `AdapterIndex` as JSON."""
        return Path(folder, f"{self.digest}.json")


class ProjectionShape(NamedTuple):
    """A linear layer of the model, whole, under its name in the checkpoint."""

    name: str
    outputs: int
    inputs: int


class FactorNames(Struct, frozen=True):
    """An adapter adds `scale * b @ a` to a projection's matrix. `a` and `b` name two of its tensors."""

    a: str
    b: str
    scale: float


AdapterIndex = dict[str, FactorNames]  # by the projection's name


class ServedAdapters(Struct, frozen=True):
    """The adapters that an engine was started with. It keeps them until it stops, so a router can rely on them."""

    by_name: dict[str, Adapter] = {}
    default: Adapter | None = None  # for requests that name none, if the served model is itself an adapter
    is_enabled: bool = False  # whether requests may choose one
