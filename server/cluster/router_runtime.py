"""The router as every API sees it: an engine, whose model and tokenizer it has from its servers."""

import contextlib
import secrets
from collections.abc import AsyncIterator
from functools import partial
from urllib.parse import urlsplit

import trio
from msgspec import structs

from ...actors.cluster.links import LinkLostError, host_links
from ...actors.statistics import RouterStatistics
from ...actors.system import MAX_ROUTED, RouterActors
from ...protocol.config.router import RouterConfig
from ...protocol.config.server import ChatConfig
from ...protocol.errors import ConfigError, UnavailableError
from ...protocol.messages import Address
from ...protocol.messages import cluster as c
from ..concurrency import in_thread, sole_error
from ..engine.adapters import Adapters
from ..engine.identity import find_secret
from ..engine.images import image_decoder
from ..engine.limits import Limits
from ..engine.requests import InputProcessor
from ..engine.runtime import Runtime
from ..engine.tokenizer import Tokenizer
from ..log import log
from .connect import ConnectToServer, connect_to_server
from .link import Link, TokenizerFiles, join_server


class RouterRuntime(Runtime):
    system: RouterActors

    def __init__(
        self,
        config: RouterConfig,
        secret: str | None,
        connect: ConnectToServer = connect_to_server,
        seed: int | None = None,
    ) -> None:
        super().__init__("the servers have not answered yet")
        self.config = config
        self._connect_to_server = connect
        self._seed = seed
        self._hosts = [urlsplit(url).hostname or "" for url, _ in config.servers]
        self._secret = find_secret(secret, self._hosts)
        self._profiles: dict[int, c.ServerProfile] = {}  # of those that have ever joined
        self._files: TokenizerFiles | None = None
        self._problems: dict[int, str | None] = {}  # each server's latest
        self._settled = trio.Event()  # all have joined, or one never can

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self.system = RouterActors(self.config, secrets.token_hex(8), lambda *token: self.tokenizer.token_bytes(*token))
        with contextlib.ExitStack() as stack, sole_error():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(
                    self.system.run, {Address.SERVERS: partial(host_links, len(self._hosts), self._connect)}
                )
                await self._start(stack)
                try:
                    yield
                finally:
                    self.refusal = "the router has shut down"
                    nursery.cancel_scope.cancel()

    async def _start(self, stack: contextlib.ExitStack) -> None:
        with trio.move_on_after(self.config.server_start_timeout):
            await self._settled.wait()
        # Those of the generation servers, which come first in the configuration.
        count = len(self.config.generation_urls)
        profiles = [self._profiles[index] for index in range(count) if index in self._profiles]
        if self.failure or not profiles:
            url = self.config.generation_urls[0]
            problem = self._problems.get(0)
            raise ConfigError(self.failure or f"no generation server has answered in time; {url}: {problem}")
        assert self._files
        self.tokenizer = await in_thread(Tokenizer.from_parts, *structs.astuple(self._files))
        self.chat = profiles[0].chat
        capacity = min(sum(profile.capacity for profile in profiles), MAX_ROUTED)
        max_seq_len = min(profile.max_seq_len for profile in profiles)
        max_prompt = min(profile.max_prompt for profile in profiles)
        limits = Limits(max_seq_len, max_prompt, capacity, profiles[0].max_logprobs, profiles[0].max_beam_width)
        self.input_processor = InputProcessor(
            profiles[0].model,
            limits,
            self.tokenizer,
            adapters=Adapters(profiles[0].adapters),
            image_decoder=stack.enter_context(image_decoder(profiles[0].model)),
            seed=self._seed,
        )
        self.system.clients.limit = capacity
        self.refusal = None

    def chat_options(self, given: ChatConfig) -> ChatConfig:
        """What the router's file leaves unset is as the generation servers have it."""
        fields = structs.fields(ChatConfig)
        chosen = {field.name: value for field in fields if (value := getattr(given, field.name)) != field.default}
        return structs.replace(self.chat, **chosen)

    def check_health(self) -> None:
        servers = self.system.router.servers.values()
        if not any(server.role == "GENERATION" and server.is_accepting for server in servers):
            raise UnavailableError("no generation server is up")

    def describe(self) -> dict[str, object]:
        return {
            "servers": len(self._hosts),
            "servers_up": len(self.system.router.servers),
            "max_seq_len": self.input_processor.max_seq_len,
        }

    def statistics(self) -> RouterStatistics:
        return self.system.statistics()

    @contextlib.asynccontextmanager
    async def _connect(self, index: int) -> AsyncIterator[tuple[Link, c.Joined]]:
        url, _ = self.config.servers[index]
        try:
            with sole_error():
                async with self._connect_to_server(url) as link:
                    profile, files = await join_server(link, self._secret, not self._files)
                    self._check_and_add(index, profile, files)
                    yield link, c.Joined(index, profile, self._hosts[index])
            problem = "the connection to it broke"
        except LinkLostError as error:
            problem = str(error)
        except ConfigError as error:
            problem = f"it cannot be used: {error}"
            if not self._settled.is_set() and not self.has_opened:
                self.failure = f"{self._name(index)} cannot be used: {error}"
                self._settled.set()
        self._report(index, problem)
        raise LinkLostError(problem)

    def _check_and_add(self, index: int, profile: c.ServerProfile, files: TokenizerFiles | None) -> None:
        url, role = self.config.servers[index]
        if profile.role not in (None, role):
            raise ConfigError(f"it was started with --server_role {profile.role}")
        if self.config.context_urls and not profile.kv_identity:
            raise ConfigError("it has no cache_transceiver_config; start it with --server_role")
        for other_index, other in list(self._profiles.items())[:1]:
            if difference := c.first_difference(self._identity(other), self._identity(profile)):
                raise ConfigError(f"it differs from {self.config.servers[other_index][0]} in its {difference}")
            if other.arithmetic != profile.arithmetic:
                log.warning(
                    "%s computes with %s, and another server with %s; tokens may depend on where a request runs",
                    url,
                    profile.arithmetic,
                    other.arithmetic,
                )
        if role == "GENERATION" and self.has_opened and profile.max_seq_len < self.input_processor.max_seq_len:
            log.warning("%s has max_seq_len %d, and gets no longer requests", url, profile.max_seq_len)
        self._profiles[index] = profile
        self._files = self._files or files
        self._report(index, None)
        if len(self._profiles) == len(self._hosts):
            self._settled.set()

    def _identity(self, profile: c.ServerProfile) -> dict[str, str]:
        """The blocks' layout matters only if servers exchange blocks."""
        if self.config.context_urls and profile.kv_identity:
            return profile.identity | profile.kv_identity
        return profile.identity

    def _report(self, index: int, problem: str | None) -> None:
        if self._problems.get(index, "") != problem and not self.failure:
            (log.warning if problem else log.info)("%s: %s", self._name(index), problem or "up")
        self._problems[index] = problem

    def _name(self, index: int) -> str:
        url, role = self.config.servers[index]
        return f"the {role.lower()} server {url}"
