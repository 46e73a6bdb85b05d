"""One rank's models before they are built: the checkpoints are open, and no matrix has been read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

from ..protocol.adapters import ProjectionShape
from ..protocol.config.engine import EngineConfig
from ..protocol.errors import ConfigError
from ..protocol.gguf_header import join_shards, read_header
from ..protocol.messages import Loading
from ..protocol.model_info import ModelInfo
from ..protocol.parallel import Shard
from .adapters.kernels import AdaptedKernels
from .drafters import DraftModel
from .drafters.models import DRAFT_MODELS
from .kernels.interface import Kernels
from .kernels.weighing import Weighing
from .layers.context import LoadContext
from .models.decoder import Decoder
from .models.interface import Model
from .models.pooling import idle_tensors, load_pooling_model, tensor_namer
from .models.registry import spec_of
from .models.vision_model import VisionModel, load_vision_model
from .parallel.peers import Peers
from .weights.files import list_tensors
from .weights.gguf_weights import GgufNames, GgufWeights
from .weights.random_weights import RandomWeights
from .weights.tensors import Weights, text_model_name
from .weights.unread_tensors import account_for


class Models(NamedTuple):
    info: ModelInfo  # a foreign model's is complete only once it has been built
    target: Model
    drafter: DraftModel | None = None
    images: VisionModel | None = None


class Blueprint:
    def __init__(
        self, info: ModelInfo, config: EngineConfig, ops: Kernels, peers: Peers, report: Callable[[Loading], None]
    ) -> None:
        self._info = info
        self._config = config
        self._ops = ops
        self._peers = peers
        self._report = report
        self._weights = self._open_weights(info)
        self._draft_weights = self._weights
        drafter = info.drafter
        if not drafter:
            return
        if not drafter.identifying_tensor:
            self._draft_weights = self._open_weights(drafter)
        elif info.weight_files and drafter.identifying_tensor not in self._weights:
            raise ConfigError(
                f"{config.model} has no MTP layer in its weights; use another decoding_type, such as NGram"
            )

    def weigh(self) -> int:
        """In bytes. It also checks the shape and the format of every matrix, and that no tensor is overlooked."""
        weighing = Weighing(self._ops.dtype)
        ops = self._with_adapters(weighing)
        self._build(ops, positions=1)
        shard = self._peers.shard
        if shard == Shard():
            self._account_for_unread_tensors()
        elif shard.is_last and shard.tensor.index == shard.attention.index == 0 and self._info.weight_files:
            # Only the undivided model shows what no rank reads.
            Blueprint(self._info, self._config, self._ops, Peers(), lambda _: None).weigh()
        if isinstance(ops, AdaptedKernels):
            lora = self._config.lora_config
            slot_size = ops.slot_size(lora.max_lora_rank, self._ops.factor_panel)
            return weighing.nbytes + lora.max_loras * slot_size * ops.dtype.itemsize
        return weighing.nbytes

    def adaptable_projections(self) -> tuple[ProjectionShape, ...]:
        ops = self._with_adapters(Weighing(self._ops.dtype))
        self._build(ops, positions=1)
        targets = ops.targets if isinstance(ops, AdaptedKernels) else []
        return tuple(dict.fromkeys(target.projection for target in targets))

    def build(self, positions: int) -> Models:
        return self._build(self._with_adapters(self._ops), positions)

    def _with_adapters(self, ops: Kernels) -> Kernels:
        if not self._config.enable_lora:
            return ops
        layers = (f"{spec_of(self._info).layers_name}.{layer}" for layer in range(self._info.layers))
        return cast(Kernels, AdaptedKernels(ops, layers))

    def _open_weights(self, model: ModelInfo) -> Weights:
        def report(done: int, total: int) -> None:
            self._report(Loading("Loading weights", done, total))

        rounding = self._config.quantization
        if self._config.load_format == "dummy" and not model.weight_files:  # an update brings files
            return RandomWeights(model.quantization, self._ops.dtype, self._ops.device.place, rounding)
        if model.gguf_types:
            spec = spec_of(model)
            tensors = join_shards([read_header(file) for file in model.weight_files]).tensors
            weights = GgufWeights(tensors.values(), GgufNames(spec.gguf_names), self._ops.dtype, report, rounding)
            spec.rearrange_gguf(weights)
            return weights
        name_of = tensor_namer(model) if model.pooling else text_model_name
        return Weights(list_tensors(model.weight_files), self._ops.dtype, report, rounding, model.quantization, name_of)

    def _build(self, ops: Kernels, positions: int) -> Models:
        context = LoadContext(ops, self._weights, self._peers, positions)
        model, drafter = self._build_text_models(context)
        vision = self._info.vision
        images = load_vision_model(context, vision, spec_of(self._info)) if vision else None
        return Models(self._info, model, drafter, images)

    def _build_text_models(self, context: LoadContext) -> tuple[Model, DraftModel | None]:
        ops = context.ops
        if self._info.pooling:
            return load_pooling_model(context, self._info), None
        spec = spec_of(self._info)
        drafter = self._info.drafter
        if not drafter or not self._peers.shard.is_last:
            return Decoder(context, spec), None
        draft_class = DRAFT_MODELS[str(self._config.speculative_config.decoding_type)]
        model = Decoder(context, spec, lends_embedding=draft_class.reads_states)
        if drafter.is_replicated:
            own_ops = ops.unadapted if isinstance(ops, AdaptedKernels) else ops  # its layers have the same names
            context = LoadContext(own_ops, self._draft_weights, Peers(), context.positions)
        return model, draft_class(context, model, drafter)

    def _account_for_unread_tensors(self) -> None:
        if self._info.pooling:
            _account_for(self._config.model, self._weights, idle_tensors(self._info))
            return
        speculation = self._config.speculative_config
        is_idle = partial(spec_of(self._info).is_idle_tensor, drafts_by_mtp=speculation.decoding_type == "MTP")
        _account_for(self._config.model, self._weights, is_idle)
        if speculation.speculative_model:
            _account_for(speculation.speculative_model, self._draft_weights, lambda name: False)


def adaptable_projections(info: ModelInfo, config: EngineConfig, ops: Kernels) -> tuple[ProjectionShape, ...]:
    """Those of the whole model that LoRA adapters may target."""
    return Blueprint(info, config, ops, Peers(), lambda _: None).adaptable_projections() if config.enable_lora else ()


def _account_for(model: str, weights: Weights, is_idle: Callable[[str], bool]) -> None:
    if isinstance(weights, GgufWeights):
        weights.account_for_tensors(model, is_idle)
    else:
        account_for(model, {name: tensor for name, tensor in weights.unread.items() if not is_idle(name)})
