"""Nemotron-H and Nemotron 3. A layer is one norm and one mixer: Mamba2, attention without RoPE, an MLP or experts."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.model_info import CachedLayer
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..kernels.options import Activation, Experts, Scoring
from ..layers.activations import parse_activation, parse_plain_activation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.mamba2 import Mamba2Spec
from ..layers.norm import NormSpec
from ..layers.plain_mlp import PlainMlp, PlainMlpSpec
from ..layers.rope import Positive
from ..weights.gguf_weights import GgufWeights
from .gguf_config import GgufConfig
from .gguf_recurrent import merge_layers, read_whole, recurrent_head_dim, rename, restore_recurrence
from .interface import Layer
from .spec import Count, LayerPart, ModelSpec, MtpNames, Size

MixerSpec = Mamba2Spec | AttentionSpec | PlainMlpSpec | MoeSpec
# transformers renames "mamba" and "attention" to the first two.
MixerType = Literal["linear_attention", "full_attention", "mlp", "moe", "mamba", "attention"]
Pattern = Annotated[str, Meta(pattern="^[M*E-]+$")]
MIXER = "backbone.layers.*.mixer"
GGUF_NAMES = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "blk.*.attn_norm": "backbone.layers.*.norm",
    "blk.*.ssm_in": f"{MIXER}.in_proj",
    "blk.*.ssm_conv1d": f"{MIXER}.conv1d",
    "blk.*.ssm_a": f"{MIXER}.A_log",
    "blk.*.ssm_d": f"{MIXER}.D",
    "blk.*.ssm_dt.bias": f"{MIXER}.dt_bias",
    "blk.*.ssm_norm": f"{MIXER}.norm",
    "blk.*.ssm_out": f"{MIXER}.out_proj",
    "blk.*.attn_q": f"{MIXER}.q_proj",
    "blk.*.attn_k": f"{MIXER}.k_proj",
    "blk.*.attn_v": f"{MIXER}.v_proj",
    "blk.*.attn_output": f"{MIXER}.o_proj",
    "blk.*.ffn_up": f"{MIXER}.up_proj",
    "blk.*.ffn_down": f"{MIXER}.down_proj",
    "blk.*.ffn_gate_inp": f"{MIXER}.gate",
    "blk.*.exp_probs_b.bias": f"{MIXER}.gate.e_score_correction_bias",
    "blk.*.ffn_up_exps": f"{MIXER}.experts.{{expert}}.up_proj",
    "blk.*.ffn_down_exps": f"{MIXER}.experts.{{expert}}.down_proj",
    "blk.*.ffn_up_shexp": f"{MIXER}.shared_experts.up_proj",
    "blk.*.ffn_down_shexp": f"{MIXER}.shared_experts.down_proj",
    "blk.*.ffn_latent_down": f"{MIXER}.fc1_latent_proj",
    "blk.*.ffn_latent_up": f"{MIXER}.fc2_latent_proj",
    # The MTP layer's attention and experts are one block.
    "blk.*.nextn.enorm": "mtp.layers.0.enorm",
    "blk.*.nextn.hnorm": "mtp.layers.0.hnorm",
    "blk.*.nextn.eh_proj": "mtp.layers.0.eh_proj",
    "blk.*.post_attention_norm": "mtp.layers.1.norm",
    "blk.*.nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}
# A file's keys do not tell an MLP from experts, so a layer is known by one of its tensors.
GGUF_MIXERS = {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}


class NemotronHSpec(ModelSpec, frozen=True, kw_only=True):
    model_type = "nemotron_h"
    embedding_name = "backbone.embeddings"
    layers_name = "backbone.layers"
    first_norm_name = "norm"
    final_norm_name = "backbone.norm_f"
    gguf_names = GGUF_NAMES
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

    def is_idle_tensor(self, name: str, drafts_by_mtp: bool) -> bool:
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

    @classmethod
    def config_from_gguf(cls, gguf: GgufConfig) -> dict[str, Any]:
        merge_layers(gguf, "attention.head_count_kv")
        merge_layers(gguf, "feed_forward_length")
        if epsilon := gguf.get("attention.layer_norm_epsilon", Positive, None):
            gguf.keys.setdefault("attention.layer_norm_rms_epsilon", epsilon)
        config = super().config_from_gguf(gguf)
        del config["rope_parameters"]
        gguf.get("rope.dimension_count", Count, 0)  # it is there although nothing is rotated
        gguf.expect("attention.value_length", gguf.get("attention.key_length"))
        mtp_layers = gguf.get("nextn_predict_layers", Count, 0)
        pattern = [
            next((letter for part, letter in GGUF_MIXERS.items() if f"blk.{layer}.{part}.weight" in gguf.tensors), "-")
            for layer in range(config["num_hidden_layers"] - mtp_layers)
        ]
        mlp_sizes = [shape[0] for name, (_, shape) in gguf.tensors.items() if name.endswith(".ffn_up.weight")]
        return (
            config
            | cls._experts_from_gguf(gguf)
            | {
                "layer_norm_epsilon": config.pop("rms_norm_eps"),
                "hybrid_override_pattern": "".join(pattern),
                "num_nextn_predict_layers": mtp_layers,
                "head_dim": gguf.get("attention.key_length"),
                "mamba_num_heads": gguf.get("ssm.time_step_rank"),
                "mamba_head_dim": recurrent_head_dim(gguf),
                "n_groups": gguf.get("ssm.group_count"),
                "ssm_state_size": gguf.get("ssm.state_size"),
                "conv_kernel": gguf.get("ssm.conv_kernel"),
                "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in gguf.tensors),
                "intermediate_size": max(mlp_sizes, default=1),
                "mlp_bias": any(name.endswith(".ffn_up.bias") for name in gguf.tensors),
            }
        )

    @staticmethod
    def _experts_from_gguf(gguf: GgufConfig) -> dict[str, Any]:
        if not gguf.keys.get("expert_count"):
            return {}
        gguf.expect("expert_shared_count", 1)
        return {
            "n_routed_experts": gguf.get("expert_count"),
            "num_experts_per_tok": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.get("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": gguf.get("expert_shared_feed_forward_length"),
            "moe_latent_size": gguf.get("moe_latent_size", Size, None),
            "n_group": gguf.get("expert_group_count", Size, 1),
            "topk_group": gguf.get("expert_group_used_count", Size, 1),
            "norm_topk_prob": gguf.get("expert_weights_norm", bool, False),
            "routed_scaling_factor": gguf.get("expert_weights_scale", Positive, 1.0),
        }

    def rearrange_gguf(self, weights: GgufWeights) -> None:
        """The converter reorders each head's queries and keys alike, which without RoPE changes no score."""
        for layer in range(self.num_hidden_layers):
            (mixer,) = self._mixers(layer)
            if isinstance(mixer, Mamba2Spec):
                name = f"{self.layers_name}.{layer}.mixer"
                restore_recurrence(weights, name, mixer)
                read_whole(weights, f"{name}.D", mixer.heads)
                read_whole(weights, f"{name}.norm.weight", mixer.value_size)
        if self.mtp_layers:
            block = f"{self.layers_name}.{self.num_hidden_layers}"
            for part in ("norm", "mixer.q_proj", "mixer.k_proj", "mixer.v_proj", "mixer.o_proj"):
                rename(weights, f"{block}.{part}.", f"mtp.layers.0.{part}.")
            rename(weights, f"{block}.", "mtp.layers.1.")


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
