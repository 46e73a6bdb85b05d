"""How a model is divided among ranks.

Ranks are numbered stage by stage. The last one is the leader: it speaks for all, and makes their transfers.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct

from .config.engine import EngineConfig
from .errors import ConfigError
from .model_info import ExpertSizes, ModelInfo

MAX_SUGGESTED = 64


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
    attention: Cut = Cut()  # with attention data parallelism, whose sequences it runs; `tensor` is then whole

    @classmethod
    def of_rank(cls, rank: int, config: EngineConfig) -> "Shard":
        stage, index = divmod(rank, config.tensor_parallel_size)
        per_set = config.tensor_parallel_size // config.expert_sets
        place = Cut(index, config.tensor_parallel_size)
        return cls(
            stage=Cut(stage, config.pipeline_parallel_size),
            tensor=Cut() if config.enable_attention_dp else place,
            experts=Cut(index // per_set, config.expert_sets),
            expert_tensor=Cut(index % per_set, per_set),
            attention=place if config.enable_attention_dp else Cut(),
        )

    @property
    def is_last(self) -> bool:
        return self.stage.index == self.stage.count - 1

    def kept_layers(self, model: ModelInfo) -> dict[int, Cut]:
        """Those of the model's `pool_layers` that this rank keeps, by number, each with its share of that layer."""
        numbers = map(model.cache_of, self.stage.of(model.layers))
        kept = {number: self.tensor for number in numbers if number is not None}
        if model.drafter and self.is_last:
            drafters = range(len(model.cached_layers), len(model.pool_layers))
            kept |= dict.fromkeys(drafters, Cut() if model.drafter.is_replicated else self.tensor)
        return kept


def ranks_of_pool(index: int, config: EngineConfig) -> range:
    """Those that keep pieces of one pool, and run its sequences. Without attention data parallelism, these are all."""
    return range(index, config.ranks, config.attention_ranks)


def check_division(model: ModelInfo, config: EngineConfig) -> None:
    tensor = config.tensor_parallel_size
    sets = config.expert_sets
    experts = model.experts
    if config.ranks == sets == 1 and config.moe_tensor_parallel_size in (None, 1):
        return
    if model.foreign:
        raise ConfigError(f"{model.family} runs through transformers' code, on one device; drop tp_size and pp_size")
    if tensor > 1 and not config.deterministic:
        raise ConfigError("with tp_size, all ranks must round alike; leave deterministic on")
    if config.pipeline_parallel_size > model.layers:
        raise ConfigError(
            f"pp_size is {config.pipeline_parallel_size}, but the model has {model.layers} layers; lower it"
        )
    if config.pipeline_parallel_size > 1 and model.why_no_pipeline:
        raise ConfigError(
            f"pp_size cannot divide this {model.family} model, since {model.why_no_pipeline}; use tp_size instead"
        )
    if not config.enable_attention_dp and (misfit := _misfit(model, tensor)):
        fitting = _listed(range(1, MAX_SUGGESTED + 1), lambda size: not _misfit(model, size))
        raise ConfigError(f"tp_size {tensor} does not divide the model's {misfit}; use {fitting}, or pp_size")
    if sets > 1 and not experts:
        raise ConfigError(f"ep_size is {sets}, but the model has no experts; remove it")
    if sets * (config.moe_tensor_parallel_size or tensor // sets) != tensor:
        raise ConfigError(
            f"ep_size ({sets}) times moe_tensor_parallel_size must be tp_size ({tensor}); the experts use its devices"
        )
    if experts and not _experts_fit(experts, tensor, sets):
        raise ConfigError(
            f"with tp_size {tensor}, ep_size {sets} does not divide the model's {experts.count} experts of size "
            f"{experts.intermediate_size}; use {_sizes_for_experts(model, experts, config)}"
        )


def _experts_fit(experts: ExpertSizes, ranks: int, sets: int) -> bool:
    return not (ranks % sets or experts.count % sets or experts.intermediate_size % (ranks // sets))


def _sizes_for_experts(model: ModelInfo, experts: ExpertSizes, config: EngineConfig) -> str:
    """The values of ep_size that fit, or if there are none, those of tp_size for which some do."""

    def ep_sizes(ranks: int) -> str:
        return _listed(range(1, ranks + 1), lambda sets: _experts_fit(experts, ranks, sets))

    def fits(ranks: int) -> bool:
        return bool(ep_sizes(ranks)) and (config.enable_attention_dp or not _misfit(model, ranks))

    return ep_sizes(config.tensor_parallel_size) or f"tp_size {_listed(range(1, MAX_SUGGESTED + 1), fits)}"


def _misfit(model: ModelInfo, ranks: int) -> str | None:
    """The first size that so many ranks cannot divide."""
    for split in model.split_sizes:
        if split.size % ranks and not (split.may_be_shared and ranks % split.size == 0):
            return split.name
    return None


def _listed(sizes: Iterable[int], fits: Callable[[int], bool]) -> str:
    return " or ".join(map(str, filter(fits, sizes)))
