"""A model that has no file here, run by transformers' own code, with our matmuls and our paged attention.

A step's rows go in as one long sequence, each with its own position. That is right if only attention looks from one
row to another, which `survey` finds out before the first step.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec import structs
from torch import Tensor, nn

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import ConfigError, first_line
from ...protocol.model import ModelSpec
from ..kernels.interface import Kernels, LayerCache, Rows
from ..step.buffers import Buffers
from ..weights.quantised import INT8, Weight, to_int8
from ..weights.unread_tensors import log_unread, refuse_peft_names
from .decoder import Decoder
from .foreign_skeleton import build_skeleton
from .foreign_survey import Halves, survey


class ForeignDecoder(Decoder):
    def __init__(self, ops: Kernels, spec: ModelSpec, config: EngineConfig) -> None:
        with _refusing(config.model):
            self._halves = Halves(_load(ops, Path(spec.weight_files[0]).parent, config))
            found = survey(self._halves, spec, ops.operand_dtype)
        is_overridden = config.kv_cache_config.max_attention_window and found.layers == spec.layers
        self.ops = ops
        self.spec = structs.replace(found, windows=spec.windows) if is_overridden else found
        shape = config.max_seq_len or spec.max_positions, found.head_dim // 2
        self._no_rotation = ops.device.put(torch.cat([torch.ones(shape), torch.zeros(shape)], dim=1))

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Sequence[LayerCache], hidden: Tensor, buffers: Buffers,
        taps: Mapping[int, Tensor] | None = None,
    ) -> None:  # fmt: skip
        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, _: object) -> Tensor:
            qkv = torch.cat([query, key, value], dim=1).flatten(1)
            cache = next(upcoming)
            attended = qkv.new_zeros(query.shape, dtype=self.ops.operand_dtype).flatten(1)
            self.ops.rotate_and_store(qkv, self._no_rotation, rows, cache)
            self.ops.attention(qkv[:, : attended.shape[1]], scale, rows, cache, attended)
            return attended.float().view(query.shape)

        upcoming = iter(caches)
        positions = rows.positions.long()
        hidden.copy_(self._halves.body(tokens[rows.seats.long(), positions].long(), positions, attend))

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        out.copy_(self._halves.head(hidden))


class Linear(nn.Module):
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


def weigh_foreign(spec: ModelSpec, config: EngineConfig, dtype: torch.dtype) -> int:
    """The bytes that the model will hold once it is loaded."""
    with _refusing(config.model):
        model = build_skeleton(Path(spec.weight_files[0]).parent, config.trust_remote_code)
    total = 0
    for name, weight in _linear_weights(model).items():
        total += INT8.nbytes(*weight.shape) if config.quantization else weight.numel() * dtype.itemsize
        del model.get_submodule(name).weight
    return total + sum(parameter.nbytes for parameter in model.parameters())


@contextlib.contextmanager
def _refusing(model: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # code that is not ours can raise anything
        raise ConfigError(f"{model} cannot run through transformers' code: {first_line(error)}") from None


def _linear_weights(model: Any) -> dict[str, Tensor]:
    """Of the layers that our matmul replaces, as [outputs, inputs]."""
    layers = {name: own for name, own in model.named_modules() if type(own) in (nn.Linear, transformers.Conv1D)}
    return {name: own.weight if isinstance(own, nn.Linear) else own.weight.T for name, own in layers.items()}


def _load(ops: Kernels, folder: Path, config: EngineConfig) -> Any:
    """Its matrices stay in the model's dtype. All else is float32, as activations are here."""
    trust_remote_code = config.trust_remote_code
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=ops.dtype, trust_remote_code=trust_remote_code, use_safetensors=True, output_loading_info=True,
        attn_implementation="eager", experts_implementation="eager",
        disable_mmap=True,  # a tensor that is mapped would change when its file is overwritten
    )  # fmt: skip
    if report["missing_keys"]:  # transformers would make them up
        refuse_peft_names(config.model, sorted(report["unexpected_keys"]))
        raise ValueError(f"tensor {min(report['missing_keys'])} is missing; download the checkpoint again")
    log_unread(config.model, report["unexpected_keys"])
    model.requires_grad_(False)
    weights = _linear_weights(model)
    while weights:  # so that each is freed once it is packed
        name, weight = weights.popitem()
        bias = model.get_submodule(name).bias
        model.set_submodule(name, Linear(ops, to_int8(weight) if config.quantization else weight, bias))
    return model.to(ops.device.place).float()
