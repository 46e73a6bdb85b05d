"""Pauses, sleep, updates of the weights and resets of the cache. Each is the same few messages:

    Hold ─▶ beams ─▶ scheduler ─▶ Held;  Reload ─▶ supervisor ─▶ runner ─▶ Reloaded;  Proceed ─▶ beams ─▶ scheduler

To the other actors a reload looks like a runner that was lost and replaced.
"""

from ..protocol import messages as m
from ..protocol.errors import RequestError, UnavailableError
from ..protocol.messages import Address, PauseMode
from ..protocol.model_info import ModelInfo
from .core import Inbox, Post


class Control:
    """Only one operation may run at a time, and none may be cancelled unless the whole engine is."""

    def __init__(self, inbox: Inbox, post: Post) -> None:
        self.is_paused = False
        self.is_asleep = False
        self._inbox = inbox
        self._post = post
        self._updates = 0

    async def pause(self, mode: PauseMode) -> None:
        self.is_paused = True
        await self._hold(mode)

    async def resume(self) -> None:
        self.is_paused = False
        await self._proceed()

    async def reset_prefix_cache(self) -> None:
        """Running sequences compute their blocks again, as after a preemption."""
        await self._reload("keep", m.Reload(self.is_asleep))

    async def sleep(self, mode: PauseMode) -> None:
        _refuse_to_keep(mode)
        await self._reload(mode, m.Reload(asleep=True))

    async def wake_up(self) -> None:
        if self.is_asleep:
            await self._reload("wait", m.Reload(asleep=False))

    async def update(self, model: ModelInfo, version: str | None, mode: PauseMode) -> str:
        """Returns the version, which is the number of updates so far unless one is given."""
        _refuse_to_keep(mode)
        version = version or str(self._updates + 1)
        await self._reload(mode, m.Reload(self.is_asleep, model, version))
        self._updates += 1
        return version

    async def _reload(self, mode: PauseMode, reload: m.Reload) -> None:
        await self._hold(mode)
        await self._post(Address.SUPERVISOR, reload)
        reloaded = await self._inbox.receive()
        assert isinstance(reloaded, m.Reloaded)
        if not reloaded.refusal:
            self.is_asleep = reload.asleep
        await self._proceed()
        if reloaded.refusal:
            raise UnavailableError(reloaded.refusal) if reloaded.is_runner_lost else RequestError(reloaded.refusal)

    async def _hold(self, mode: PauseMode) -> None:
        await self._post(Address.BEAMS, m.Hold(mode))
        held = await self._inbox.receive()
        assert isinstance(held, m.Held)

    async def _proceed(self) -> None:
        if not self.is_paused and not self.is_asleep:
            await self._post(Address.BEAMS, m.Proceed())


def _refuse_to_keep(mode: PauseMode) -> None:
    if mode == "keep":
        raise RequestError("mode cannot be keep here, or a reply could mix two versions; use wait or abort", "mode")
