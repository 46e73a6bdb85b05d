"""Nemotron-H and Nemotron 3. A layer is one norm and one mixer: Mamba2, attention without RoPE, an MLP or experts."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..kernels.options import Activation, Experts, Scoring
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.mamba2 import Mamba2Spec
from ..layers.norm import NormSpec
from ..layers.plain_mlp import PlainMlp, PlainMlpSpec, parse_plain_activation
from ..layers.rope import Positive
from .interface import Layer
from .spec import Count, LayerPart, ModelSpec, MtpNames, Size, parse_activation

MixerSpec = Mamba2Spec | AttentionSpec | PlainMlpSpec | MoeSpec
# transformers renames "mamba" and "attention" to the first two.
MixerType = Literal["linear_attention", "full_attention", "mlp", "moe", "mamba", "attention"]
Pattern = Annotated[str, Meta(pattern="^[M*E-]+$")]


class NemotronHSpec(ModelSpec, frozen=True, kw_only=True):
    model_type = "nemotron_h"
    embedding_name = "backbone.embeddings"
    layers_name = "backbone.layers"
    final_norm_name = "backbone.norm_f"
    inert_keys = (
        *("chunk_size", "expand", "hidden_dropout", "mamba_proj_bias", "moe_shared_expert_overlap"),
        *("num_logits_to_keep", "rescale_prenorm_residual", "residual_in_fp32", "use_mamba_kernels"),
        *("time_step_floor", "time_step_max", "time_step_min", "time_step_rank"),
    )

    rms_norm_eps: float = 0.0  # it reads `layer_norm_epsilon` instead
    rope_parameters: dict[str, Any] | None = None
    layer_norm_epsilon: float
    head_dim: Size
    layers_block_type: list[MixerType] | None

    mamba_num_heads: Size
    mamba_head_dim: Size
    mamba_hidden_act: str
    n_groups: Size
    ssm_state_size: Size
    conv_kernel: Size
    use_conv_bias: bool
    use_bias: bool
    time_step_limit: tuple[float, float]

    mlp_hidden_act: str
    mlp_bias: bool
    n_routed_experts: Count
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    moe_shared_expert_intermediate_size: Count
    moe_latent_size: Size | None
    n_group: Size
    topk_group: Size
    norm_topk_prob: bool
    routed_scaling_factor: Positive

    num_nextn_predict_layers: Count
    mtp_layers_block_type: list[MixerType] | None

    # Older spellings, which transformers moves into the fields above.
    hybrid_override_pattern: Pattern | None = None
    mtp_hybrid_override_pattern: Pattern | None = None
    mamba_n_groups: Size | None = None
    mamba_d_conv: Size | None = None
    mamba_conv_bias: bool | None = None
    mamba_dt_limit: tuple[float, float] | None = None

    def layer_parts(self, layer: int) -> list[LayerPart]:
        return list(self._mixers(layer))

    def _mixers(self, layer: int) -> list[MixerSpec]:
        """Only the MTP layer has more than one."""
        if layer >= self.num_hidden_layers:
            return list(map(self._mixer, self.mtp_layers_block_type or []))
        return [self._mixer((self.layers_block_type or [])[layer])]

    def _mixer(self, mixer_type: MixerType) -> MixerSpec:
        match mixer_type:
            case "linear_attention" | "mamba":
                return self._mamba2()
            case "full_attention" | "attention":
                return self._attention()
            case "mlp":
                return self._mlp()
            case "moe":
                return self._moe()

    def _mamba2(self) -> Mamba2Spec:
        if parse_activation(self.mamba_hidden_act) is not Activation.SILU:
            raise ConfigError(f"Mamba2 with {self.mamba_hidden_act!r} is not supported; use a model with silu")
        return Mamba2Spec(
            hidden_size=self.hidden_size,
            heads=self.mamba_num_heads,
            key_heads=self.n_groups,
            key_dim=self.ssm_state_size,
            value_dim=self.mamba_head_dim,
            convolution_width=self.conv_kernel,
            convolution_bias=self.use_conv_bias,
            bias=self.use_bias,
            norm_eps=self.layer_norm_epsilon,
            step_limits=self.time_step_limit,
        )

    def _attention(self) -> AttentionSpec:
        return AttentionSpec(
            hidden_size=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim,
            rope=None,
        )

    def _mlp(self) -> PlainMlpSpec:
        activation = parse_plain_activation(self.mlp_hidden_act)
        return PlainMlpSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=activation,
            bias=self.mlp_bias,
        )

    def _moe(self) -> MoeSpec:
        if self.mlp_bias:
            raise ConfigError("mlp_bias is not supported beside experts; use a model without it")
        experts = Experts(
            count=self.n_routed_experts,
            chosen=self.num_experts_per_tok,
            size=self.moe_intermediate_size,
            scoring=Scoring.SIGMOID,
            groups=self.n_group,
            kept_groups=self.topk_group,
            normalised=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
        )
        return MoeSpec(
            hidden_size=self.hidden_size,
            experts=experts,
            activation=parse_plain_activation(self.mlp_hidden_act),
            shared_size=self.moe_shared_expert_intermediate_size,
            latent_size=self.moe_latent_size,
        )

    def cache_owner(self, layer: int) -> int | None:
        return layer if self._caching_mixers(layer) else None

    def cached_layer(self, layer: int) -> CachedLayer:
        mixers = self._caching_mixers(layer)
        if layer >= self.num_hidden_layers and list(map(type, mixers)) != [AttentionSpec]:
            raise ConfigError(
                f"an MTP layer of {self.mtp_layers_block_type} is not supported, since it must have one attention and "
                "no Mamba2; use another decoding_type, such as NGram"
            )
        return mixers[0].cached_layer

    def _caching_mixers(self, layer: int) -> list[Mamba2Spec | AttentionSpec]:
        return [mixer for mixer in self._mixers(layer) if isinstance(mixer, Mamba2Spec | AttentionSpec)]

    def load_layer(self, context: LoadContext, name: str, layer: int) -> Layer:
        mixers = self._mixers(layer)
        names = [name] if layer < self.num_hidden_layers else [f"{name}.{part}" for part in range(len(mixers))]
        return NemotronHLayer(context, self.norm(self.hidden_size), dict(zip(names, mixers, strict=True)))

    def norm(self, size: int) -> NormSpec:
        return NormSpec(size, self.layer_norm_epsilon)

    @property
    def layers_with_rope(self) -> range:
        return range(0)

    @property
    def mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    @property
    def mtp_names(self) -> MtpNames:
        """The checkpoint counts each of its mixers as a layer."""
        first = "mtp.layers.0"
        last = f"mtp.layers.{len(self.mtp_layers_block_type or []) - 1}"
        return MtpNames("mtp.layers", f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", f"{last}.final_layernorm")

    def is_idle_mtp_tensor(self, name: str, drafts_by_mtp: bool) -> bool:
        return name.startswith("mtp.") and not drafts_by_mtp

    def attention(self, layer: int) -> AttentionSpec:
        return self._attention()

    def true_anyway(self) -> dict[str, Any]:
        return super().true_anyway() | {
            "attention_head_dim": self.head_dim,
            "mamba_num_groups": self.n_groups,
            "mamba_ssm_cache_dtype": "float32",
            "mamba_state_dim": self.ssm_state_size,
            "n_shared_experts": 1,
            "norm_eps": self.layer_norm_epsilon,
        }


class NemotronHLayer:
    """Each mixer has a norm before it, and is added to the residual stream."""

    def __init__(self, context: LoadContext, norm: NormSpec, mixers: dict[str, MixerSpec]) -> None:
        self.ops = context.ops
        self.peers = context.peers
        self.blocks = [
            (norm.load(context, f"{name}.norm"), mixer.load(context, f"{name}.mixer")) for name, mixer in mixers.items()
        ]

    def __call__(self, hidden: Tensor, rows: Rows, cache: Any, buffers: Buffers) -> None:
        normed = buffers("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        for norm, mixer in self.blocks:
            x = norm.as_input_of(mixer.input_matrix, hidden, normed)
            with self.peers.summing(hidden, buffers):
                if isinstance(mixer, PlainMlp | MixtureOfExperts):
                    mixer.add_to(hidden, x, buffers)
                else:
                    self.ops.linear(mixer(x, rows, cache, buffers), mixer.output, hidden, add=True)
