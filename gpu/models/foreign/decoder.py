"""A model that has no file here, run by transformers' own code, with our matmuls and our paged attention.

A step's rows go in as one long sequence, each with its own position. That is right if only attention looks from one
row to another, which `survey` finds out before the first step.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import structs
from torch import Tensor, nn

from ....protocol.config.engine import EngineConfig
from ....protocol.errors import ConfigError
from ....protocol.model_info import ModelInfo
from ...buffers import Buffers
from ...kernels.interface import Kernels, LayerCache, Rows
from ...kernels.options import AttentionOptions
from ...layers.rope import rotation_table
from ...weights.files import DAMAGED
from ...weights.quantised import Weight
from ...weights.rounding import quantise, rounding_for
from ...weights.unread_tensors import log_unread, refuse_peft_names
from ..interface import Model
from .refusals import on_trial, refusing
from .skeleton import auto_class, build_skeleton, drop_encoders, load_config
from .survey import SplitModel, survey


class ForeignDecoder(Model):
    def __init__(self, ops: Kernels, info: ModelInfo, config: EngineConfig) -> None:
        with refusing(config.model, info.family):
            model = _load(ops, Path(info.weight_files[0]).parent, config)
            with on_trial():
                self._model = SplitModel(model)
                measured = survey(self._model, info.max_positions, ops.operand_dtype)
        self.ops = ops
        self.vocab_size = info.vocab_size
        self.hidden_size = measured.hidden_size
        self.info = structs.replace(info, layers=len(measured.cached_layers), cached_layers=measured.cached_layers)
        windows = config.kv_cache_config.max_attention_window
        if windows and self.info.layers == info.layers:
            self.info = self.info.with_windows(windows)
        # The model's code has already rotated the queries and keys.
        positions = config.max_seq_len or info.max_positions
        self._no_rotation = ops.device.put(rotation_table(None, measured.head_dim, positions))

    def forward(
        self,
        tokens: Tensor,
        rows: Rows,
        caches: Sequence[LayerCache],
        hidden: Tensor,
        buffers: Buffers,
        taps: Mapping[int, Tensor] | None = None,
    ) -> None:
        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, _: object) -> Tensor:
            qkv = torch.cat([query, key, value], dim=1).flatten(1)
            cache = next(upcoming)
            attended = qkv.new_zeros(query.shape, dtype=self.ops.operand_dtype).flatten(1)
            self.ops.rotate_and_store(qkv, self._no_rotation, rows, cache)
            self.ops.attention(qkv[:, : attended.shape[1]], options, rows, cache, attended)
            return attended.float().view(query.shape)

        upcoming = iter(caches)
        positions = rows.positions.long()
        hidden.copy_(self._model.body(tokens[rows.slots.long(), positions].long(), positions, attend))

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        out.copy_(self._model.head(hidden))


class KernelLinear(nn.Module):
    """Our matmul in place of a linear layer."""

    def __init__(self, ops: Kernels, weight: Weight, bias: Tensor | None) -> None:
        super().__init__()
        self._ops = ops
        self._matrix = ops.pack(weight, None if bias is None else bias.float())
        self.weight = ops.device.put(torch.empty(0))  # models ask it for their dtype and device

    def forward(self, x: Tensor) -> Tensor:
        operand = x.reshape(-1, x.shape[-1]).to(self._ops.operand_dtype).contiguous()
        out = operand.new_empty([len(operand), self._matrix.outputs], dtype=torch.float32)
        if len(operand):  # an expert may get no row
            self._ops.linear(operand, self._matrix, out)
        return out.view(*x.shape[:-1], self._matrix.outputs)


def weigh_foreign(info: ModelInfo, config: EngineConfig, dtype: torch.dtype) -> int:
    """The bytes that the model will hold once it is loaded."""
    folder = Path(info.weight_files[0]).parent
    with refusing(config.model, info.family):
        model = build_skeleton(load_config(config.model, folder, config.trust_remote_code), config.trust_remote_code)
    total = 0
    for name, weight in _linear_weights(model).items():
        scheme = rounding_for(config.quantization, name, weight.shape[1])
        total += scheme.nbytes(*weight.shape) if scheme else weight.numel() * dtype.itemsize
        del model.get_submodule(name).weight
    return total + sum(parameter.nbytes for parameter in model.parameters())


def _linear_weights(model: Any) -> dict[str, Tensor]:
    """Of the layers that our matmul replaces, as [outputs, inputs]."""
    return {
        name: module.weight if isinstance(module, nn.Linear) else module.weight.T
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, transformers.Conv1D)
    }


def _load(ops: Kernels, folder: Path, config: EngineConfig) -> Any:
    """Its matrices stay in the model's dtype. All else is float32, as activations are here."""
    model, report = auto_class(load_config(config.model, folder, config.trust_remote_code)).from_pretrained(
        folder,
        dtype=ops.dtype,
        trust_remote_code=config.trust_remote_code,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are refused below, by name
        attn_implementation="eager",
        experts_implementation="eager",
        disable_mmap=True,  # a tensor that is mapped would change when its file is overwritten
    )
    encoders = tuple(f"{name}." for name in drop_encoders(model))
    # transformers would make up the tensors that are missing, or have another shape.
    if missing := [name for name in report["missing_keys"] if not name.startswith(encoders)]:
        refuse_peft_names(config.model, sorted(report["unexpected_keys"]))
        raise ConfigError(f"tensor {min(missing)} is missing: {DAMAGED}")
    if report["mismatched_keys"]:
        name, found, implied = min(report["mismatched_keys"])
        raise ConfigError(
            f"tensor {name} has shape {list(found)}, but config.json implies {list(implied)}; "
            "use the config.json that belongs to these weights"
        )
    log_unread(config.model, [*report["unexpected_keys"], *(f"{prefix}*" for prefix in encoders)])
    model.requires_grad_(False)
    weights = _linear_weights(model)
    while weights:  # so that each is freed once it is packed
        name, weight = weights.popitem()
        bias = model.get_submodule(name).bias
        scheme = rounding_for(config.quantization, name, weight.shape[1])
        model.set_submodule(name, KernelLinear(ops, quantise(weight, scheme) if scheme else weight, bias))
    return model.to(ops.device.place).float()
