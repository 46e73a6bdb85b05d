"""A server's end of the link to a router."""

import contextlib

import quart
from msgspec import structs

from ...actors.cluster.links import LinkLostError, Relay
from ...protocol.config.server import ChatConfig, ServerConfig
from ...protocol.messages import cluster as c
from ..concurrency import in_thread
from ..engine.engine_runtime import EngineRuntime
from ..engine.identity import find_secret, identify_adapters, identify_blocks
from ..engine.tickets import EVERY_ADDRESS
from .link import PATH, Link, TokenizerFiles, accept_router


class RouterEndpoint:
    def __init__(self, runtime: EngineRuntime, options: ServerConfig) -> None:
        self._runtime = runtime
        self._options = options

    def add_route(self, app: quart.Quart) -> None:
        @app.websocket(PATH)
        async def link() -> None:
            if self._runtime.refusal:
                quart.abort(503)
            await self.serve(Link(quart.websocket.send, quart.websocket.receive, c.ToServer))

    async def serve(self, link: Link) -> None:
        with contextlib.suppress(LinkLostError):
            if await accept_router(link, self._secret, lambda full: in_thread(self._describe, full)):
                await Relay(self._runtime.system.clients, self._status).run(link)

    def _secret(self) -> str:
        return find_secret(self._runtime.config.cluster_secret, [self._options.host])

    def _status(self) -> c.ServerStatus:
        runtime = self._runtime
        host = self._runtime.config.cache_transceiver_config.address
        return c.ServerStatus(
            not runtime.refusal,
            runtime.latest_runner.epoch,
            "" if host in EVERY_ADDRESS else host,
            runtime.latest_runner.kv_port,
        )

    def _describe(self, with_tokenizer: bool) -> tuple[c.ServerProfile, TokenizerFiles | None]:
        runtime = self._runtime
        config = self._runtime.config
        layout = self._runtime.latest_runner.layout
        chat = ChatConfig(**{name: getattr(self._options, name) for name in ChatConfig.__struct_fields__})
        # A router reads images itself, from the places that its own file allows.
        chat = structs.replace(chat, allowed_media_domains=None, allowed_local_media_path=None)
        adapters = runtime.input_processor.adapters.served
        profile = c.ServerProfile(
            role=self._options.server_role,
            identity=runtime.identity | identify_adapters(adapters),
            adapters=adapters,
            kv_identity=identify_blocks(layout) if config.cache_transceiver_config.backend else None,
            arithmetic=runtime.latest_runner.arithmetic,
            model=structs.replace(runtime.input_processor.model, weight_files=(), drafter=None),
            chat=runtime.chat_options(chat),
            max_seq_len=layout.max_seq_len,
            max_prompt=runtime.input_processor.limits.max_prompt,
            max_logprobs=config.max_logprobs,
            max_beam_width=config.max_beam_width,
            max_batch_size=config.most_running,
            capacity=config.max_open_sequences,
            tokens_per_block=layout.tokens_per_block,
            blocks=runtime.cache_tokens // layout.tokens_per_block if config.kv_cache_config.enable_block_reuse else 0,
        )
        return profile, TokenizerFiles(*runtime.tokenizer.parts()) if with_tokenizer else None
