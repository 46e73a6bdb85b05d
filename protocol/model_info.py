"""What the rest of the engine knows of a model. Only `gpu/models/` knows how it computes."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from msgspec import Struct, structs

from .cache_kinds import CacheKind, Recurrent, Window
from .config.sampling_defaults import SamplingDefaults
from .pooling import Pooling
from .quantization import Quantization
from .vision import Vision

Dtype = Literal["bfloat16", "float16", "float32"]


class KeysAndValues(Struct, frozen=True, tag=True):
    """What attention caches for a position: a key and a value for each KV head."""

    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return 2 * self.heads * self.head_dim

    def on_one_of(self, ranks: int) -> "KeysAndValues":
        """If there are fewer KV heads than ranks, several ranks hold the same one."""
        return KeysAndValues(max(self.heads // ranks, 1), self.head_dim)

    def block_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        return self.heads, 2, tokens_per_block * self.head_dim


class LatentEntry(Struct, frozen=True, tag=True):
    """What latent attention caches for a position: one vector, from which every head's key and value follow."""

    width: int

    def on_one_of(self, ranks: int) -> "LatentEntry":
        return self

    def block_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        return tokens_per_block, self.width


class StatePart(Struct, frozen=True):
    """Equal units of a recurrent state, such as a matrix for each head. A unit is contiguous in memory."""

    units: int
    size: int  # of each, in floats
    shares: int  # into so many equal runs of units, at most, tensor parallelism divides them


class RecurrentState(Struct, frozen=True, tag=True):
    """What a recurrent layer keeps for a whole sequence. It is float32 whatever the dtype of the model or the cache."""

    parts: tuple[StatePart, ...]
    input_width: int  # how many floats of each row the recurrence reads

    width: ClassVar[int] = 0  # it keeps nothing for a position


class CachedLayer(Struct, frozen=True):
    kind: CacheKind
    content: KeysAndValues | LatentEntry | RecurrentState
    first_position: int = 0  # 1 in a drafter that reads its target's state before each token, which token 0 lacks


class SplitSize(Struct, frozen=True):
    """A size that tensor parallelism divides among the ranks."""

    name: str  # for an error message, such as "32 heads"
    size: int
    may_be_shared: bool = False  # whether several ranks may hold the same unit, if there are too few


class ExpertSizes(Struct, frozen=True):
    count: int
    intermediate_size: int


class ModelInfo(Struct, frozen=True, kw_only=True):
    """The config reader reports it. The front process then applies the options, and adds the files of weights."""

    family: str  # the model_type; of a wrapper, that of the text model in it
    foreign: bool = False  # it has no file in gpu/models/, and runs through transformers' code
    resolved_config: str = ""  # JSON with all defaults filled in, which only the family's file can read
    wrapper_config: str = ""  # if config.json wraps a text model, the JSON around its `text_config`
    ignored_keys: tuple[str, ...] = ()  # of config.json

    pooling: Pooling | None = None  # with one, it makes a vector of each prompt, and generates nothing
    vision: Vision | None = None  # with one, prompts may hold images
    why_no_images: str | None = None  # if it has none, though its checkpoint may have an image encoder
    vocab_size: int
    max_positions: int
    end_tokens: tuple[int, ...] = ()
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    dtype: Dtype = "float32"  # of the weights and the KV cache in memory
    layers: int
    cached_layers: tuple[CachedLayer, ...] = ()  # a foreign model's are known only once the runner has loaded it
    # Unless each layer has its own: which of `cached_layers` each layer uses, or None. Its first user writes a cache.
    cache_numbers: tuple[int | None, ...] = ()

    split_sizes: tuple[SplitSize, ...] = ()
    why_no_pipeline: str | None = None  # if its layers cannot be cut into stages, such as "its layers share KV"
    experts: ExpertSizes | None = None

    weight_files: tuple[str, ...] = ()
    gguf_types: tuple[str, ...] = ()  # if those are GGUF files, the types of their tensors
    quantization: Quantization | None = None

    drafter: "ModelInfo | None" = None  # if a model drafts for this one
    # The rest is about a drafter.
    is_replicated: bool = False  # each rank of the last stage holds all of it
    captured_layers: tuple[int, ...] = ()  # those of the target whose outputs it reads, if not the last one's
    identifying_tensor: str | None = None  # if it is stored among its target's weights, this shows that it is there

    @property
    def is_encoder(self) -> bool:
        """Whether its tokens see those after them, so that it caches nothing."""
        return bool(self.pooling) and not self.cached_layers

    @property
    def purpose(self) -> str:
        """For error messages."""
        if not self.pooling:
            return "a model that generates text"
        labels = len(self.pooling.labels)
        return f"a classifier with {labels} labels" if labels > 1 else "a reranker" if labels else "an embedding model"

    @property
    def pool_layers(self) -> tuple[CachedLayer, ...]:
        """All that the KV pool holds: this model's layers, and then its drafter's."""
        return self.cached_layers + (self.drafter.cached_layers if self.drafter else ())

    def cache_of(self, layer: int) -> int | None:
        """Its place in `cached_layers`."""
        return self.cache_numbers[layer] if self.cache_numbers else layer

    def with_windows(self, windows: Sequence[int]) -> "ModelInfo":
        """The windows replace attention's kinds, and repeat if there are more layers. A cache has its writer's."""
        by_cache = {self.cache_of(layer): windows[layer % len(windows)] for layer in reversed(range(self.layers))}
        caches = [
            cache if cache.kind == Recurrent() else structs.replace(cache, kind=Window(by_cache[at]))
            for at, cache in enumerate(self.cached_layers)
        ]
        return structs.replace(self, cached_layers=tuple(caches))
