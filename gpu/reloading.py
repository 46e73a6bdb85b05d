"""A runner's stage, which can be given up and built again: with new weights, after a sleep, or just with a new pool.

The kernels and the ranks' connections stay, so nothing is compiled again. A model is built exactly as at a start,
so no family needs code for this, and its bits are those of a new engine.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ..protocol.errors import ConfigError, EngineError
from ..protocol.messages import BlockPages, Fingerprint, Loading, Reload, Reloaded, Start, Swap, Warned
from ..protocol.model_info import ModelInfo
from .blueprint import Models, adaptable_projections
from .loading import CheckedWeights, StageLoader
from .memory import release_freed_memory
from .parallel.world import World
from .step.stage import Stage
from .weights.files import DAMAGED
from .weights.fingerprint import CheckpointFiles
from .weights.finite import refuse_non_finite

INCOMPLETE = "an update must hold every tensor of the model, under the names of its checkpoint"
CHANGED = "the checkpoint's files have changed since they were loaded; update the weights from them, and wake up again"


class ReloadableStage:
    """Only this may keep the stage or its pool, or their memory would not be freed."""

    def __init__(self, start: Start, report: Callable[[Loading | Warned], None], world: World) -> None:
        self._info = start.model
        self._report = report
        self._world = world
        self._models: Models | None = None
        self._stage: Stage | None = None
        self._files = CheckpointFiles(start.model)
        self.loader = StageLoader(start, report, world)
        self.adaptable = () if start.asleep else adaptable_projections(start.model, start.config, self.loader.kernels)
        if start.asleep:
            assert start.layout
            self.layout = start.layout
            self.fingerprint = Fingerprint()
        else:
            self._models, self._stage = self.loader.load()
            self.layout = self._stage.layout
            self.fingerprint = self._files.fingerprint(world, report)

    @property
    def is_asleep(self) -> bool:
        return self._stage is None

    @property
    def stage(self) -> Stage:
        assert self._stage, "the runner is asleep"
        return self._stage

    def reload(self, reload: Reload) -> Reloaded:
        """What can be refused is refused before the old weights are given up. A later error ends the runner."""
        was_asleep = self.is_asleep
        self._stage = None
        weights = None
        try:
            if reload.update:
                weights = self._accept_update(reload.update)
            elif was_asleep and not reload.asleep:
                weights = self._check_wake(reload.fingerprint)
        except EngineError as error:
            self._rebuild(None, asleep=was_asleep)
            return Reloaded(refusal=str(error).replace(DAMAGED, INCOMPLETE) if reload.update else str(error))
        self._rebuild(weights, reload.asleep)
        return Reloaded(self.fingerprint)

    def _accept_update(self, info: ModelInfo) -> CheckedWeights:
        files = CheckpointFiles(info)
        weights = self._world.on_all_ranks(partial(self._check_whole, info))
        self.fingerprint = files.fingerprint(self._world, self._report)
        self._info = info
        self._files = files
        return weights

    def _check_whole(self, info: ModelInfo) -> CheckedWeights:
        weights = self.loader.check(info)
        refuse_non_finite(info, self._world)
        if not info.foreign:
            return weights
        models = weights.build(self.layout.max_seq_len)  # only loading shows whether transformers' code takes them
        return CheckedWeights(weights.nbytes, lambda _: models)

    def _check_wake(self, expected: Fingerprint) -> CheckedWeights:
        def check() -> CheckedWeights:
            weights = self.loader.check(self._info)
            self.loader.check_room(weights)
            return weights

        self._files = CheckpointFiles(self._info)
        if self._files.fingerprint(self._world, self._report) != expected:
            raise ConfigError(CHANGED)
        weights = self._world.on_all_ranks(check)
        self.fingerprint = expected
        return weights

    def _rebuild(self, weights: CheckedWeights | None, asleep: bool) -> None:
        if weights or asleep:
            self._models = None
        self._free_memory()
        if asleep:
            return
        if weights:
            self._models = weights.build(self.layout.max_seq_len)
            self._files.check_unchanged()
        assert self._models
        self._stage = self.loader.build_stage(self._models, self.layout)

    def _free_memory(self) -> None:
        device = self.loader.kernels.device
        device.wait()
        gc.collect()  # a stage and its recordings refer to each other
        release_freed_memory()
        device.free_bytes()  # which hands a GPU's memory back to its driver

    # The present pool, for the threads beside the steps. They are idle during a reload.

    def swap(self, swap: Swap) -> Iterator[None]:
        return self.stage.pool.swap(swap)

    def read_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        return self.stage.pool.read_pages(blocks)

    def write_pages(self, blocks: Sequence[BlockPages]) -> Iterator[memoryview]:
        return self.stage.pool.write_pages(blocks)
