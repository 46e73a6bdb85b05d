"""What the router knows of each server, and how it chooses between them."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from ...protocol.config.router import Policy, Role
from ...protocol.messages import Submit
from ...protocol.messages.cluster import ServerProfile, ServerStatus
from ..workers.watchdog import Watchdog


@dataclass(eq=False)
class RemoteServer:
    """A server, for as long as one link to it lasts. A server that comes back is a new one."""

    index: int
    role: Role
    host: str
    profile: ServerProfile
    status: ServerStatus | None = None
    subrequests: set[int] = field(default_factory=set)  # that it runs
    expected: int = 0  # sequences that will come to it from a context server
    watchdog: Watchdog = field(default_factory=Watchdog)
    was_pinged_last: bool = True  # an answer then shows that it has got all earlier messages
    last_turn: int = 0
    # The blocks that it was sent, least recently used first. A guess: if it is wrong, more is moved or computed.
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)

    @property
    def load(self) -> int:
        return len(self.subrequests) + self.expected

    @property
    def is_accepting(self) -> bool:
        return bool(self.status and self.status.accepting)

    def can_take(self, subrequest: Submit) -> bool:
        profile = self.profile
        fits_a_step = bool(subrequest.generated) or len(subrequest.prompt) <= profile.max_prompt
        fits = fits_a_step and len(subrequest.prompt) + subrequest.task.max_tokens <= profile.max_seq_len
        return fits and self.is_accepting and self.load < profile.capacity

    def cached_tokens(self, hashes: list[int]) -> int:
        return sum(1 for _ in takewhile(self.blocks.__contains__, hashes)) * self.profile.tokens_per_block

    def remember(self, hashes: list[int]) -> None:
        for block in reversed(hashes):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) > self.profile.blocks:
            self.blocks.popitem(last=False)


def block_hashes(before: int, tokens: Sequence[int], size: int) -> list[int]:
    """Each stands for its block and for all that came before."""
    blocks = (hash(tuple(tokens[at : at + size])) for at in range(0, len(tokens) - size + 1, size))
    return list(accumulate(blocks, lambda before, block: hash((before, block)), initial=before))[1:]


class LoadBalancer:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._turns = 0
        # The choices of a request come one after the other, and their prompt is hashed once.
        self._last_prompt: tuple[object, ...] = ()
        self._last_hashes: list[int] = []

    def choose(
        self, servers: list[RemoteServer], subrequest: Submit, sibling: RemoteServer | None
    ) -> RemoteServer | None:
        """The choices of one request stay together, to share their prompt. Of equals, the one that waited longest."""
        candidates = [server for server in servers if server.can_take(subrequest)]
        if sibling in candidates:
            return sibling
        if not candidates:
            return None
        sizes = {server.profile.tokens_per_block for server in candidates}
        hashes = {size: self.hashes(subrequest, size) for size in sizes}

        def cost(server: RemoteServer) -> float:
            if self.policy == "round_robin":
                return 0
            cached = server.cached_tokens(hashes[server.profile.tokens_per_block])
            length = len(subrequest.prompt) + len(subrequest.generated)
            return server.load / server.profile.max_batch_size - cached / length

        chosen = min(candidates, key=lambda server: (cost(server), server.last_turn, server.index))
        self._turns += 1
        chosen.last_turn = self._turns
        return chosen

    def hashes(self, subrequest: Submit, size: int) -> list[int]:
        if self.policy != "kv_cache_aware":
            return []
        namespace = hash(subrequest.prompt.namespace)
        if (size, subrequest.prompt) != self._last_prompt:
            self._last_prompt = size, subrequest.prompt
            self._last_hashes = block_hashes(namespace, subrequest.prompt.keys, size)
        whole = self._last_hashes
        remaining = subrequest.prompt.keys[len(whole) * size :] + subrequest.generated
        return whole + block_hashes(whole[-1] if whole else namespace, remaining, size)
