"""How a model is divided among ranks.

Ranks are numbered stage by stage. The last one is the leader: it speaks for all, and makes their transfers.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct, structs

from .config.engine import EngineConfig
from .errors import ConfigError
from .model import ModelSpec

MOST_SUGGESTED = 64


class Cut(Struct, frozen=True):
    """One of so many equal parts."""

    index: int = 0
    count: int = 1

    def of(self, size: int) -> range:
        return range(size * self.index // self.count, size * (self.index + 1) // self.count)

    def within(self, units: int) -> "Cut":
        """If there are fewer units than parts, neighbours hold the same one."""
        return Cut(self.index * units // self.count, units) if units < self.count else self


class Shard(Struct, frozen=True):
    """What one rank has of a model."""

    stage: Cut = Cut()
    tensor: Cut = Cut()
    experts: Cut = Cut()  # which of them
    expert_tensor: Cut = Cut()  # and which part of each

    @classmethod
    def of_rank(cls, rank: int, config: EngineConfig) -> "Shard":
        stage, index = divmod(rank, config.tensor_parallel_size)
        per_set = config.tensor_parallel_size // config.expert_sets
        return cls(
            Cut(stage, config.pipeline_parallel_size),
            Cut(index, config.tensor_parallel_size),
            Cut(index // per_set, config.expert_sets),
            Cut(index % per_set, per_set),
        )

    @property
    def is_last(self) -> bool:
        return self.stage.index == self.stage.count - 1

    def narrow(self, spec: ModelSpec) -> ModelSpec:
        """The model as this rank's layers see it: with fewer heads, and narrower MLPs."""
        parts = self.tensor.count
        experts = spec.experts
        drafter = spec.drafter
        if experts:
            size = experts.size // self.expert_tensor.count
            experts = structs.replace(experts, size=size, shared_size=experts.shared_size // parts)
        return structs.replace(
            spec,
            heads=spec.heads // parts,
            kv_heads=max(spec.kv_heads // parts, 1),
            intermediate_size=spec.intermediate_size // parts,
            experts=experts,
            drafter=self.narrow(drafter) if drafter and is_divided(drafter) else drafter,
        )


def is_divided(drafter: ModelSpec) -> bool:
    """An MTP layer is as wide as its target's. Other drafters are small, and each rank of the last stage has all."""
    return drafter.reads_states and not drafter.captured_layers


def check_division(spec: ModelSpec, config: EngineConfig) -> None:
    tensor = config.tensor_parallel_size
    sets = config.expert_sets
    experts = spec.experts
    if config.ranks == sets == 1 and config.moe_tensor_parallel_size in (None, 1):
        return
    if spec.foreign:
        raise ConfigError(f"{spec.family} runs through transformers' code, on one device; drop tp_size and pp_size")
    if tensor > 1 and not config.deterministic:
        raise ConfigError("with tp_size, all ranks must round alike; leave deterministic on")
    if config.pipeline_parallel_size > spec.layers:
        raise ConfigError(
            f"pp_size is {config.pipeline_parallel_size}, but the model has {spec.layers} layers; lower it"
        )
    if misfit := _misfit(spec, tensor):
        fitting = _listed(range(1, MOST_SUGGESTED + 1), lambda size: not _misfit(spec, size))
        raise ConfigError(f"tp_size {tensor} does not divide the model's {misfit}; use {fitting}, or pp_size")
    if sets > 1 and not experts:
        raise ConfigError(f"ep_size is {sets}, but the model has no experts; remove it")
    if sets * (config.moe_tensor_parallel_size or tensor // sets) != tensor:
        raise ConfigError(
            f"ep_size ({sets}) times moe_tensor_parallel_size must be tp_size ({tensor}); the experts use its devices"
        )
    if experts:

        def fits(sets: int) -> bool:
            return not (tensor % sets or experts.count % sets or experts.size % (tensor // sets))

        if not fits(sets):
            raise ConfigError(
                f"with tp_size {tensor}, ep_size {sets} does not divide the model's {experts.count} experts of size "
                f"{experts.size}; use {_listed(range(1, tensor + 1), fits) or 'another tp_size'}"
            )


def _misfit(spec: ModelSpec, parts: int) -> str | None:
    experts = spec.experts
    sizes = {f"{spec.heads} heads": spec.heads}
    if not spec.latent and parts % spec.kv_heads:
        sizes[f"{spec.kv_heads} KV heads"] = spec.kv_heads
    if not experts or experts.dense_layers:
        sizes[f"intermediate size of {spec.intermediate_size}"] = spec.intermediate_size
    if experts:
        sizes[f"shared experts' size of {experts.shared_size}"] = experts.shared_size
    return next((name for name, size in sizes.items() if size % parts), None)


def _listed(sizes: Iterable[int], fits: Callable[[int], bool]) -> str:
    return " or ".join(map(str, filter(fits, sizes)))
