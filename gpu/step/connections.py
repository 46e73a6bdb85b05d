"""How one rank works with the others in a step. It is set up once, and outlasts every stage and model."""

from typing import NamedTuple

from ...protocol.model_info import ModelInfo
from ..kernels.interface import Kernels
from ..parallel.expert_exchange import ExpertExchange
from ..parallel.peers import Peers, TensorPeers
from ..parallel.process_group import ProcessGroup
from ..parallel.world import World
from .lockstep import Lockstep


class RankConnections(NamedTuple):
    peers: Peers  # which hold the other parts of each layer
    lockstep: Lockstep | None  # if those have sequences of their own
    pipeline: ProcessGroup | None
    arithmetic: str  # equal exactly where two runners round alike


def connect_ranks(world: World, info: ModelInfo, ops: Kernels, on_gpu: bool) -> RankConnections:
    """All ranks must call it together."""
    config = world.config
    shard = world.shard
    peers = Peers(shard)
    lockstep = None
    arithmetic = ops.arithmetic
    if shard.tensor.count > 1:
        peers = TensorPeers(shard, ops, world.tensor_parallel_group(on_gpu))
        arithmetic += f", tp_size {config.tensor_parallel_size}, ep_size {config.expert_sets}"
    elif shard.attention.count > 1 and info.experts:  # without experts, each rank computes as one device does
        peers = ExpertExchange(shard, ops, world.tensor_parallel_group(on_gpu), config.tokens_per_step(on_gpu))
        on_hosts = world.tensor_parallel_group(on_gpu=False, purpose="shapes")
        lockstep = Lockstep(on_hosts, shard.attention.index, shard.attention.count)
        arithmetic += f", attention DP {shard.attention.count}, ep_size {config.expert_sets}"
    pipeline = world.pipeline_parallel_group(on_gpu) if shard.stage.count > 1 else None
    return RankConnections(peers, lockstep, pipeline, arithmetic)
