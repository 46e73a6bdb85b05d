"""A trainer that pauses an engine, puts it to sleep and updates its weights, whatever else is going on.

Weights are a number, which is also their file's name and their version. The first are 0.
"""

import contextlib

import trio
from msgspec import structs

from actors_engine.protocol import messages as m
from actors_engine.protocol.errors import RequestError, UnavailableError

BAD = "bad"  # a file that the runner refuses


def weights_of(model):
    return int(model.weight_files[0]) if model.weight_files else 0


def fingerprint_of(weights):
    return m.Fingerprint(str(weights or ""))


class Trainer:
    def __init__(self, engine):
        self.engine = engine
        self.control = engine.control
        self.rng = engine.rng
        self.weights = 0  # the latest that the engine has taken
        self._turn = trio.StrictFIFOLock()

    async def run(self, kind):
        """One visit, which leaves the engine running."""
        name, mode = kind.split()
        async with self._turn:
            if name == "pause":
                await self.control.pause(mode)
                await self._meanwhile()
                await self.control.resume()
            elif name == "sleep":
                with contextlib.suppress(UnavailableError):
                    await self.control.sleep(mode)
                    await self._meanwhile()
                while self.control.is_asleep and not self.engine.failure:
                    with contextlib.suppress(UnavailableError):
                        await self.control.wake_up()
                    await trio.sleep(0.1)
            else:
                await self._change(name, mode)

    async def _meanwhile(self):
        steps = [scheduler.steps for scheduler in self.engine.schedulers]
        await trio.sleep(self.rng.uniform(0, 1))
        assert [scheduler.steps for scheduler in self.engine.schedulers] == steps, "a step was planned during a pause"
        if self.rng.random() < 0.6:
            await self._change(self.rng.choice(["update", "update", "spoil", "reset"]), "wait")

    async def _change(self, name, mode):
        file = BAD if name == "spoil" else str(self.weights + 1)
        model = structs.replace(self.engine.scenario.model, weight_files=(file,))
        try:
            if name == "reset":
                await self.control.reset_prefix_cache()
            else:
                await self.control.update(model, file, mode)
                self.weights = weights_of(model)
        except RequestError:
            assert name == "spoil", "a good update was refused"
        except UnavailableError:
            assert self.engine.runners.history, "an update failed without a cause"
