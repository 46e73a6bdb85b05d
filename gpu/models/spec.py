"""What every family's file provides."""

from typing import Annotated, Any, ClassVar, NamedTuple, Protocol

from msgspec import UNSET, Meta, Struct, UnsetType

from ...protocol.cache_kinds import CacheKind, Full, Window
from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer, Dtype, SplitSize
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.experts import MoeSpec
from ..layers.latent_attention import LatentAttentionSpec
from ..layers.linear_attention import LinearAttentionSpec
from ..layers.mlp import MlpSpec
from ..layers.norm import NormSpec
from ..layers.rope import Rope, parse_rope
from ..layers.short_convolution import ShortConvolutionSpec
from ..weights.gguf_weights import GgufWeights
from .gguf_config import GgufConfig, shared_config
from .gguf_layout import SHARED_NAMES, split_fused_qkv, undo_interleaving
from .interface import Layer, Prologue

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]

AnyAttentionSpec = AttentionSpec | LatentAttentionSpec | LinearAttentionSpec | ShortConvolutionSpec

FULL_ATTENTION = "full_attention"
SLIDING_ATTENTION = "sliding_attention"
LINEAR_ATTENTION = "linear_attention"
LAYER_TYPES = FULL_ATTENTION, SLIDING_ATTENTION


class LayerPart(Protocol):
    """The spec of a layer's attention, its MLP, or anything else in it that ranks divide."""

    @property
    def split_sizes(self) -> list[SplitSize]: ...


class MtpNames(NamedTuple):
    """Where a checkpoint stores the parts of its first MTP layer."""

    layer: str
    embedding_norm: str
    state_norm: str
    merge: str
    final_norm: str


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model's config.json, as its family reads it.

    Each field is a key that the family reads, and the log names any other key that asks for something. A field needs
    a default only if transformers' config class has none.
    """

    model_type: ClassVar[str]  # of transformers' config class
    rotates_part_of_heads: ClassVar[bool] = False  # whether transformers' code for it heeds `partial_rotary_factor`
    keys_read_as_given: ClassVar[tuple[str, ...]] = ()  # fields that transformers' class would not keep as they are
    extra_rope_keys: ClassVar[tuple[str, ...]] = ()  # keys of `rope_parameters` that the family reads for itself
    inert_keys: ClassVar[tuple[str, ...]] = ()  # keys that only tell how it was trained, or how other programs run it
    default_dtype: ClassVar[Dtype] = "float32"  # if config.json names none

    embedding_name: ClassVar[str] = "model.embed_tokens"
    layers_name: ClassVar[str] = "model.layers"
    first_norm_name: ClassVar[str] = "input_layernorm"  # within a layer
    final_norm_name: ClassVar[str] = "model.norm"
    head_name: ClassVar[str] = "lm_head"
    gguf_names: ClassVar[dict[str, str]] = SHARED_NAMES  # from a GGUF file's names of tensors to the checkpoint's
    gguf_interleaves_rope: ClassVar[bool] = False  # whether the converter reorders each head's queries and keys

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size | None
    max_position_embeddings: Size
    rms_norm_eps: float
    tie_word_embeddings: bool
    rope_parameters: dict[str, Any] | None
    # Older spellings, which transformers moves into `rope_parameters`.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | UnsetType = UNSET
    partial_rotary_factor: float | None = None

    # A family defines these three.

    def attention(self, layer: int) -> AnyAttentionSpec:
        """Or whatever takes its place, such as a recurrence."""
        raise NotImplementedError

    def mlp(self, layer: int) -> MlpSpec | MoeSpec:
        raise NotImplementedError

    def load_layer(self, context: LoadContext, name: str, layer: int) -> Layer:
        """An MTP layer is loaded by this too, as layer number `num_hidden_layers`."""
        raise NotImplementedError

    # It overrides those of the following in which it differs.

    def layer_type(self, layer: int) -> str:
        """One of LAYER_TYPES. It chooses among several RoPEs, if the config has them."""
        return FULL_ATTENTION

    @property
    def layers_with_rope(self) -> range:
        """Those of which `rope` may be asked."""
        return range(self.num_hidden_layers)

    def layer_parts(self, layer: int) -> list[LayerPart]:
        return [self.attention(layer), self.mlp(layer)]

    def cache_owner(self, layer: int) -> int | None:
        """The layer that writes the cache which this one uses: itself, an earlier one, or None if it uses none."""
        return layer

    def cached_layer(self, layer: int) -> CachedLayer:
        """Only asked of a layer that is its own `cache_owner`."""
        return self.attention(layer).cached_layer

    @property
    def why_no_pipeline(self) -> str | None:
        shares = any(self.cache_owner(layer) not in (layer, None) for layer in range(self.num_hidden_layers))
        return "its layers share their KV cache" if shares else None

    def norm(self, size: int) -> NormSpec:
        return NormSpec(size, self.rms_norm_eps)

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @property
    def logit_soft_cap(self) -> float | None:
        return None

    def load_prologue(self, context: LoadContext, embeddable_ids: int) -> Prologue | None:
        """A model that has one must say `why_no_pipeline`. `Decoder` explains `embeddable_ids`."""
        return None

    @property
    def mtp_layers(self) -> int:
        """How many config.json claims. The checkpoint may still lack them."""
        return 0

    @property
    def mtp_names(self) -> MtpNames:
        layer = f"{self.layers_name}.{self.num_hidden_layers}"
        return MtpNames(layer, f"{layer}.enorm", f"{layer}.hnorm", f"{layer}.eh_proj", f"{layer}.shared_head.norm")

    def is_idle_tensor(self, name: str, drafts_by_mtp: bool) -> bool:
        """Whether it may go unread without a notice. Of several MTP layers, the first makes every draft."""
        number = name.removeprefix(f"{self.layers_name}.").partition(".")[0]
        return bool(self.mtp_layers) and number.isdecimal() and int(number) >= self.num_hidden_layers + drafts_by_mtp

    def true_anyway(self) -> dict[str, Any]:
        """Keys that other families read, each with the value at which it describes this model and needs no notice."""
        windows = [self.cached_layer(layer).kind.window for layer in self.caching_layers]
        layer_types = [SLIDING_ATTENTION if window else FULL_ATTENTION for window in windows]
        settings = {
            "tie_word_embeddings": self.tie_word_embeddings,
            "original_max_position_embeddings": self.max_position_embeddings,
            "layer_types": layer_types,
            "use_sliding_window": SLIDING_ATTENTION in layer_types,
            "mlp_bias": False,
            "use_qk_norm": False,
        }
        if isinstance(attention := self.attention(0), AttentionSpec):
            settings |= dict.fromkeys(["attention_bias", "qkv_bias"], attention.qkv_bias)
            settings["qk_head_dim"] = attention.head_dim
            settings["use_qk_norm"] = attention.qk_norm is not None
        return settings

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        """The config.json that a GGUF file's keys stand for."""
        return shared_config(gguf)

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        """Undo what llama.cpp's converter has done to the family's tensors."""
        for layer in range(self.num_hidden_layers):
            if isinstance(attention := self.attention(layer), AttentionSpec):
                split_fused_qkv(weights, layer, attention)
                if self.gguf_interleaves_rope:
                    undo_interleaving(weights, layer, attention)

    # These help it to do so, and follow from the above.

    def plain_attention(self, layer: int, head_dim: int | None) -> AttentionSpec:
        """Grouped-query attention with RoPE, and with no bias, norm or window. A family replaces what differs."""
        return AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim or self.hidden_size // self.num_attention_heads,
            rope=self.rope(layer),
        )

    def rope_section(self, layer: int) -> dict[str, Any]:
        parameters = self.rope_parameters or {}
        layer_type = self.layer_type(layer)
        if not parameters.keys() & set(LAYER_TYPES):
            return parameters
        if not isinstance(section := parameters.get(layer_type), dict):
            raise ConfigError(f"config.json: rope_parameters has no section for {layer_type} layers; correct it")
        return section

    def rope(self, layer: int) -> Rope:
        rope = parse_rope(self.rope_section(layer))
        if rope.partial_rotary_factor != 1 and not self.rotates_part_of_heads:
            raise ConfigError(
                f"a partial_rotary_factor is not supported for {self.model_type}; use a model that rotates whole heads"
            )
        return rope

    def cache_kind(self, layer: int, window: int | None) -> CacheKind:
        return Window(window) if window and self.layer_type(layer) == SLIDING_ATTENTION else Full()

    def listed_layer_type(self, layer_types: list[str], layer: int, known: tuple[str, ...] = LAYER_TYPES) -> str:
        if len(layer_types) != self.num_hidden_layers:
            raise ConfigError(
                f"config.json has {len(layer_types)} layer_types for {self.num_hidden_layers} layers; correct it"
            )
        if layer_types[layer] not in known:
            raise ConfigError(
                f"the layer type {layer_types[layer]!r} is not supported; use a model with {', '.join(known)}"
            )
        return layer_types[layer]

    @property
    def caching_layers(self) -> list[int]:
        """Those that write a cache of their own."""
        return [layer for layer in range(self.num_hidden_layers) if self.cache_owner(layer) == layer]

    def all_parts(self) -> list[LayerPart]:
        """Of every layer, and of the MTP layer."""
        layers = range(self.num_hidden_layers + bool(self.mtp_layers))
        return [part for layer in layers for part in self.layer_parts(layer)]

    @property
    def first_experts(self) -> MoeSpec | None:
        """All layers that have experts have the same sizes."""
        return next((part for part in self.all_parts() if isinstance(part, MoeSpec)), None)
