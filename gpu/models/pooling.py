"""A model that is pooled: an encoder, or a decoder without its logits, and a head for the pooled vector."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from ...protocol.model_info import ModelInfo
from ..buffers import Buffers
from ..kernels.interface import Rows
from ..kernels.options import PlainActivation
from ..layers.context import LoadContext
from ..layers.linear import as_operand
from ..weights.files import FileTensor
from ..weights.tensors import text_model_name
from .bert import IDLE_TENSORS, BertEncoder, EncoderRows, encoder_spec, encoder_tensor_name
from .decoder import Decoder
from .interface import Caches, Model, Taps
from .registry import spec_of


class PoolingModel(Model):
    """`forward` gives each token's final state, and `logits` puts vectors that were pooled through the head."""

    def __init__(self, context: LoadContext, info: ModelInfo) -> None:
        assert info.pooling
        self.ops = context.ops
        self.vocab_size = info.vocab_size
        self.hidden_size = info.pooling.hidden_size
        self._head = []
        for layer in info.pooling.head if context.peers.shard.is_last else ():
            weight = context.weights.matrix(f"{layer.name}.weight", layer.outputs, layer.inputs).plain
            bias = context.vector(f"{layer.name}.bias", layer.outputs) if layer.bias else None
            self._head.append((layer, self.ops.pack(weight, bias)))

    def logits(self, hidden: Tensor, out: Tensor, buffers: Buffers) -> None:
        for layer, matrix in self._head:
            result = buffers(layer.name, len(hidden), layer.outputs)
            self.ops.linear(as_operand(self.ops, hidden, buffers), matrix, result)
            if layer.tanh:
                self.ops.activate(result, PlainActivation.TANH, result)
            hidden = result
        self.ops.copy(hidden, out)


class PooledEncoder(PoolingModel):
    def __init__(self, context: LoadContext, info: ModelInfo) -> None:
        self._encoder = BertEncoder(context, encoder_spec(info))
        super().__init__(context, info)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Caches, hidden: Tensor, buffers: Buffers, taps: Taps | None = None
    ) -> None:
        assert isinstance(rows, EncoderRows)
        self._encoder(tokens, rows, hidden, buffers)


class PooledDecoder(PoolingModel):
    def __init__(self, context: LoadContext, info: ModelInfo) -> None:
        self._decoder = Decoder(context, spec_of(info), has_logits=False)
        super().__init__(context, info)

    def forward(
        self, tokens: Tensor, rows: Rows, caches: Caches, hidden: Tensor, buffers: Buffers, taps: Taps | None = None
    ) -> None:
        self._decoder.forward(tokens, rows, caches, hidden, buffers)
        if self._decoder.peers.shard.is_last:
            self._decoder.norm(hidden, hidden)


def load_pooling_model(context: LoadContext, info: ModelInfo) -> PoolingModel:
    return PooledEncoder(context, info) if info.is_encoder else PooledDecoder(context, info)


def tensor_namer(info: ModelInfo) -> Callable[[FileTensor], str]:
    """Gives the name by which the model asks for a tensor. A body that was saved by itself has no prefix."""
    assert info.pooling
    heads = [layer.name for layer in info.pooling.head]
    body = "" if info.is_encoder else spec_of(info).layers_name.partition(".")[0]

    def name_of(tensor: FileTensor) -> str:
        with_folder = f"{Path(tensor.file).parent.name}/{tensor.name}"  # each Dense module has one to itself
        if with_folder.rpartition(".")[0] in heads:
            return with_folder
        if info.is_encoder:
            return encoder_tensor_name(tensor.name)
        name = text_model_name(tensor)
        return name if name.partition(".")[0] in (body, "lm_head", "score") else f"{body}.{name}"

    return name_of


def idle_tensors(info: ModelInfo) -> Callable[[str], bool]:
    """Tells the tensors that serve only to predict tokens."""
    if info.is_encoder:
        return lambda name: bool(IDLE_TENSORS.search(name))
    spec = spec_of(info)
    return lambda name: name.startswith(f"{spec.head_name}.") or spec.is_idle_tensor(name, drafts_by_mtp=False)
