"""The options of a router."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .engine import Seconds
from .options import doc

Role = Literal["CONTEXT", "GENERATION"]
Policy = Literal["round_robin", "load_balancing", "kv_cache_aware"]


class RouterConfig(Struct, frozen=True, kw_only=True):
    context_urls: tuple[str, ...] = ()
    generation_urls: tuple[str, ...]
    context_policy: Policy = "round_robin"
    generation_policy: Policy = "round_robin"
    max_local_prefill_length: Annotated[int, Meta(ge=0)] | None = None
    max_retries: Annotated[
        int, Meta(ge=0), doc("How many times in a row a request may lose its server before it fails.")
    ] = 1
    server_start_timeout: Seconds = 180.0
    request_timeout: Seconds = 180.0

    @property
    def servers(self) -> list[tuple[str, Role]]:
        roles: dict[Role, tuple[str, ...]] = {"GENERATION": self.generation_urls, "CONTEXT": self.context_urls}
        return [(url, role) for role, urls in roles.items() for url in urls]
