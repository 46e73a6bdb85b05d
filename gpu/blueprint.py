"""One rank's models before they are built: the checkpoints are open, and no matrix has been read."""

import re
from collections.abc import Callable

from ..protocol.config.engine import EngineConfig
from ..protocol.errors import ConfigError
from ..protocol.messages import Loading
from ..protocol.model import ModelSpec
from ..protocol.parallel import Shard
from .drafters import DraftModel
from .drafters.models import DRAFT_MODELS
from .kernels.interface import Kernels
from .kernels.weighing import Weighing
from .models.decoder import Decoder
from .parallel.peers import Peers
from .parallel.slices import Slices
from .weights.random_weights import RandomWeights
from .weights.tensors import Weights
from .weights.unread_tensors import account_for

LAYER_NUMBER = re.compile(r"model\.layers\.(\d+)\.")


class Blueprint:
    def __init__(
        self, spec: ModelSpec, config: EngineConfig, ops: Kernels, peers: Peers, report: Callable[[Loading], None]
    ) -> None:
        def open_weights(own: ModelSpec) -> Weights:
            if config.load_format == "dummy":
                return RandomWeights(own.quantization, ops, int8)
            return Weights(own.weight_files, ops, lambda *counts: report(Loading("Loading weights", *counts)), int8)

        kind = str(config.speculative_config.decoding_type)
        int8 = config.quantization == "int8"
        self._spec = peers.shard.narrow(spec)
        self._ops = ops
        self._kind = kind
        self._shard = peers.shard
        self._whole_spec = spec
        self._config = config
        self._whole = open_weights(spec)
        if kind == "MTP" and spec.weight_files and f"model.layers.{spec.layers}.eh_proj.weight" not in self._whole:
            raise ConfigError(
                f"{config.model} has no MTP layer in its weights; use another decoding_type, such as NGram"
            )
        self._weights = self._whole if peers.shard == Shard() else Slices(self._whole, ops, peers, spec.kv_heads)
        self._draft_weights = open_weights(spec.drafter) if spec.drafter and kind != "MTP" else self._weights

    def weigh(self) -> int:
        """In bytes. It also checks the shape and the format of every matrix, and that no tensor is overlooked."""
        if self._spec.foreign:
            from .models.foreign import weigh_foreign  # transformers' models take seconds to import

            return weigh_foreign(self._spec, self._config, self._ops.dtype)
        self._build(weighing := Weighing(self._ops.dtype), 1)
        if self._shard == Shard():
            self._account_for_unread_tensors()
        elif self._shard.is_last and self._shard.tensor.index == 0 and self._spec.weight_files:
            # Only the undivided model shows what no rank reads.
            Blueprint(self._whole_spec, self._config, self._ops, Peers(), lambda _: None).weigh()
        return weighing.nbytes

    def build(self, positions: int) -> tuple[Decoder, DraftModel | None]:
        return self._build(self._ops, positions)

    def _build(self, ops: Kernels, positions: int) -> tuple[Decoder, DraftModel | None]:
        model = Decoder(ops, self._weights.packed_by(ops), self._spec, positions)
        drafter = self._spec.drafter
        if not drafter or not self._shard.is_last:
            return model, None
        return model, DRAFT_MODELS[self._kind](model, self._draft_weights.packed_by(ops), drafter, positions)

    def _account_for_unread_tensors(self) -> None:
        first_idle_layer = self._spec.layers + (self._kind == "MTP")

        def is_of_an_idle_mtp_layer(name: str) -> bool:
            layer = LAYER_NUMBER.match(name)
            return bool(layer and int(layer[1]) >= first_idle_layer and self._spec.mtp_layers)

        unread = {name: entry for name, entry in self._whole.unread.items() if not is_of_an_idle_mtp_layer(name)}
        account_for(self._config.model, unread)
        if drafter := self._config.speculative_config.speculative_model:
            account_for(drafter, self._draft_weights.unread)
