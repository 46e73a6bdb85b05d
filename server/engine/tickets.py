"""A hand-over that a caller makes itself, from one engine to another.

The ticket passes through the caller's hands, so it is signed, together with the prompt that it was made for.
"""

import hmac
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from ...actors.handshake import SIGNATURE_BYTES, sign
from ...protocol.errors import RequestError
from ...protocol.messages import KvSource, Submit
from ...protocol.messages.cluster import VERSION, first_difference

PARAM = "disaggregated_params"
EVERY_ADDRESS = ("0.0.0.0", "::")


class DisaggregatedParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """Ask one engine for `context_only`. Give what it returns to another, as `generation_only`."""

    request_type: Literal["context_only", "generation_only", "context_and_generation"] | None = None
    opaque_state: bytes | None = None
    first_gen_tokens: list[int] | None = None  # for the caller; the generation engine arrives at the same again
    # TensorRT-LLM's others, which are ignored:
    first_gen_log_probs: Any = None
    ctx_request_id: Any = None
    disagg_request_id: Any = None
    draft_tokens: Any = None
    ctx_dp_rank: Any = None
    ctx_info_endpoint: Any = None


class Ticket(Struct):
    version: int
    identity: dict[str, str]
    source: KvSource
    seed: int


@dataclass(frozen=True)
class TicketSigner:
    secret: str
    identity: dict[str, str]
    host: str
    port: Callable[[], int]  # a new runner may have another

    def issue(self, submits: tuple[Submit, ...]) -> tuple[tuple[Submit, ...], DisaggregatedParams]:
        first, *others = (submit.with_max_tokens(1) for submit in submits)
        host = socket.getfqdn() if self.host in EVERY_ADDRESS else self.host
        source = KvSource(host, self.port(), secrets.token_hex(16), len(first.prompt))
        ticket = msgspec.msgpack.encode(Ticket(VERSION, self.identity, source, first.task.sampling.seed))
        params = DisaggregatedParams(request_type="context_only", opaque_state=self._sign(ticket, first) + ticket)
        return (structs.replace(first, lease=source.lease), *others), params

    def redeem(self, submits: tuple[Submit, ...], state: bytes | None, keep_seed: bool) -> tuple[Submit, ...]:
        state = state or b""
        signature = state[:SIGNATURE_BYTES]
        encoded = state[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._sign(encoded, submits[0])):
            raise RequestError(
                "opaque_state was not made for this prompt and cache_salt by a server with the same secret", PARAM
            )
        fields = msgspec.msgpack.decode(encoded)
        ours = {"protocol version": str(VERSION)} | self.identity
        if difference := first_difference(ours, {"protocol version": str(fields["version"])} | fields["identity"]):
            raise RequestError(f"the context server differs in its {difference}", PARAM)
        ticket = msgspec.convert(fields, Ticket)
        seed = submits[0].task.sampling.seed if keep_seed else ticket.seed
        return tuple(structs.replace(submit.with_sampling(seed=seed), source=ticket.source) for submit in submits)

    def _sign(self, ticket: bytes, submit: Submit) -> bytes:
        prompt = submit.prompt
        images = [(span.start, span.tile.digest) for span in prompt.images]
        return sign(self.secret, "ticket", ticket, prompt.namespace, prompt.tokens, images)
