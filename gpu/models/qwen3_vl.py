"""Qwen3-VL: the text models, which are Qwen3's with multimodal RoPE, and the image encoder, which Qwen3.5 has too.

An image keeps its shape, and is a single tile. In Qwen3-VL, some of the encoder's inner layers also feed the text
model's first layers ("DeepStack").
"""

from dataclasses import replace
from itertools import product
from math import isqrt
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.messages import ImageTile
from ..kernels.options import PlainActivation
from ..layers.attention import AttentionSpec
from ..layers.context import LoadContext
from ..layers.expert_weights import ExpertLayout
from ..layers.experts import MixtureOfExperts, MoeSpec
from ..layers.full_attention import FullAttentionSpec
from ..layers.linear import Outputs, column_parallel
from ..layers.mlp import GatedMlp
from ..layers.norm import LayerNormSpec
from ..layers.rope import PlainRope, rotation_table
from ..layers.row_rotations import RowRotations
from ..layers.vision_block import VisionBlockSpec
from .llama import LlamaLikeSpec
from .qwen3_moe import Qwen3MoeSpec
from .spec import Count, ModelSpec, Size
from .vision import Channels, EncoderBuffers, ImageEncoder, PatchEmbedding, VisionSpec, make_tile, patch_coordinates

if TYPE_CHECKING:
    from PIL.Image import Image

MROPE_KEYS = "mrope_section", "mrope_interleaved"
NORM_EPS = 1e-6
MAX_ASPECT_RATIO = 200  # the processor refuses more


class Qwen3VlSpec(LlamaLikeSpec, frozen=True, kw_only=True):
    model_type = "qwen3_vl_text"
    extra_rope_keys = MROPE_KEYS

    attention_bias: bool
    tie_word_embeddings: bool = False  # the wrapper says

    def attention(self, layer: int) -> AttentionSpec:
        attention = super().attention(layer)
        bias = self.attention_bias
        return replace(attention, qk_norm=self.norm(attention.head_dim), qkv_bias=bias, output_bias=bias)


class Qwen3VlMoeSpec(Qwen3MoeSpec, frozen=True, kw_only=True):
    model_type = "qwen3_vl_moe_text"
    extra_rope_keys = MROPE_KEYS

    use_sliding_window: bool = False
    norm_topk_prob: bool | None = True

    def load_mlp(self, context: LoadContext, layer_name: str, layer: int) -> GatedMlp | MixtureOfExperts:
        mlp = self.mlp(layer)
        name = f"{layer_name}.mlp"
        if not isinstance(mlp, MoeSpec):
            return mlp.load(context, name)
        # The published experts are [inputs, outputs]. transformers holds and may save them the other way round.
        down = context.weights.shape(f"{name}.experts.down_proj")
        return mlp.load(context, name, ExpertLayout(transposed=down[1:] == (mlp.experts.size, self.hidden_size)))


class Qwen3VlVisionSpec(VisionSpec, frozen=True, kw_only=True):
    processor_class = "Qwen2VLImageProcessorPil"
    processor_options = "size", "min_pixels", "max_pixels"
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    default_mrope_section: ClassVar[tuple[int, int, int]] = 24, 20, 20

    depth: Size
    num_heads: Size
    in_channels: Channels
    spatial_merge_size: Size
    temporal_patch_size: Size
    out_hidden_size: Size
    num_position_embeddings: Size
    deepstack_visual_indexes: tuple[Count, ...] = ()
    rope_parameters: dict[str, Any]

    @property
    def merge_size(self) -> int:
        return self.spatial_merge_size

    @property
    def tapped_blocks(self) -> list[int]:
        """Each has a merger, which is numbered by its place in the config's list."""
        return sorted({index for index in self.deepstack_visual_indexes if index < self.depth})

    @property
    def levels(self) -> int:
        return 1 + len(self.tapped_blocks)

    @property
    def block(self) -> VisionBlockSpec:
        attention = FullAttentionSpec(
            hidden_size=self.hidden_size, heads=self.num_heads, qkv_names=("qkv",), output_name="proj"
        )
        return VisionBlockSpec(
            attention=attention,
            mlp=self.mlp("linear_fc1", "linear_fc2"),
            norm=LayerNormSpec(self.hidden_size, NORM_EPS),
            attention_name="attn",
            norm_names=("norm1", "norm2"),
        )

    def rope_axes(self, text: ModelSpec, pairs: int) -> list[int]:
        """The coordinates take turns, and the time has what is left once a section is used up."""
        given = text.rope_section(0).get("mrope_section", self.default_mrope_section)
        section = msgspec.convert(given, tuple[Count, Count, Count])
        return [pair % 3 if pair < 3 * section[pair % 3] else 0 for pair in range(pairs)]

    def check(self, processor: Any, text: ModelSpec) -> int:
        self.rope_axes(text, 0)
        if self.out_hidden_size != text.hidden_size or self.block.attention.head_dim % 4:
            raise ConfigError("out_hidden_size must be the text model's hidden_size, and 4 must divide a head's size")
        if (processor.patch_size, processor.merge_size) != (self.patch_size, self.merge_size):
            raise ConfigError("the image processor's patch_size and merge_size are not the model's")
        area = (self.patch_size * self.merge_size) ** 2
        least, most = (processor.size[edge] // area for edge in ("shortest_edge", "longest_edge"))
        return int(max(most, 2 * least + MAX_ASPECT_RATIO))  # the sides of a small or narrow image are rounded up

    def cut(self, processor: Any, image: "Image") -> list[str | ImageTile]:
        result = processor([image], temporal_patch_size=1)
        _, rows, columns = (int(patches) // self.merge_size for patches in result["image_grid_thw"][0])
        return [make_tile(result["pixel_values"], rows, columns)]

    def load(self, context: LoadContext, text: ModelSpec) -> ImageEncoder:
        return Qwen3VlEncoder(context, self)


class Qwen35VisionSpec(Qwen3VlVisionSpec, frozen=True, kw_only=True):
    default_mrope_section = 11, 11, 10

    @property
    def tapped_blocks(self) -> list[int]:
        return []


class Qwen3VlEncoder(ImageEncoder):
    def __init__(self, context: LoadContext, spec: Qwen3VlVisionSpec) -> None:
        self.ops = context.ops
        self.spec = spec
        name = "model.visual"
        self.patches = PatchEmbedding(context, f"{name}.patch_embed.proj", spec, spec.temporal_patch_size)
        self.positions = context.table(f"{name}.pos_embed.weight", spec.num_position_embeddings, spec.hidden_size)
        self.blocks = [spec.block.load(context, f"{name}.blocks.{index}") for index in range(spec.depth)]
        self.merger = Merger(context, f"{name}.merger", spec, norms_whole_tokens=False)
        self.inner_mergers = {}
        for index in spec.tapped_blocks:
            merger = f"{name}.deepstack_merger_list.{spec.deepstack_visual_indexes.index(index)}"
            self.inner_mergers[index] = Merger(context, merger, spec, norms_whole_tokens=True)

    def __call__(self, tile: ImageTile, buffers: EncoderBuffers, out: list[Tensor]) -> None:
        hidden = self.patches(tile, buffers)
        rows, columns = patch_coordinates(tile, self.spec.merge_size)
        numbers = buffers.upload("numbers", np.arange(len(hidden)))
        self._add_positions(hidden, rows, columns, numbers, buffers)
        rotations = RowRotations(buffers.upload("rotations", self._rotations(rows, columns)), numbers)
        tiles = buffers.attention_tiles(len(hidden))
        deeper_levels = iter(out[1:])
        for index, block in enumerate(self.blocks):
            block(hidden, tiles, buffers.by_patch, rotations)
            if index in self.inner_mergers:
                self.inner_mergers[index](hidden, buffers, next(deeper_levels))
        self.merger(hidden, buffers, out[0])

    def _add_positions(
        self, hidden: Tensor, rows: NDArray[Any], columns: NDArray[Any], numbers: Tensor, buffers: EncoderBuffers
    ) -> None:
        """A square of learnt positions is stretched over the image, so each patch gets a blend of four."""
        side = isqrt(self.spec.num_position_embeddings)
        term = buffers.by_patch("position", len(hidden), hidden.shape[1])
        for (row, row_weight), (column, column_weight) in product(_neighbours(rows, side), _neighbours(columns, side)):
            self.ops.gather(self.positions, buffers.upload("positions", row * side + column), term)
            self.ops.scale_rows(term, buffers.upload("weights", row_weight * column_weight), numbers)
            self.ops.gather(term, numbers, hidden, add=True)

    def _rotations(self, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float32]:
        """Half of a head's pairs turn with the row, and half with the column."""
        rope = PlainRope(rope_theta=self.spec.rope_parameters["rope_theta"])
        longest = int(max(rows.max(), columns.max())) + 1
        cosines, sines = np.split(rotation_table(rope, self.spec.block.attention.head_dim // 2, longest).numpy(), 2, 1)
        return np.concatenate([cosines[rows], cosines[columns], sines[rows], sines[columns]], axis=1)


def _neighbours(coordinates: NDArray[Any], side: int) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Along one axis: the learnt positions before and after each patch, with their weights."""
    exact = coordinates * (side - 1) / max(coordinates.max(), 1)
    before = exact.astype(np.int64)
    return [(before, 1 - (exact - before)), (np.minimum(before + 1, side - 1), exact - before)]


class Merger:
    """An MLP from a token's patches to a vector for the text model."""

    def __init__(self, context: LoadContext, name: str, spec: Qwen3VlVisionSpec, norms_whole_tokens: bool) -> None:
        self.ops = context.ops
        size = spec.hidden_size * spec.merge_size**2
        self.norm_size = size if norms_whole_tokens else spec.hidden_size
        self.norm = LayerNormSpec(self.norm_size, NORM_EPS).load(context, f"{name}.norm")
        self.up, self.down = (
            self.ops.pack(*column_parallel(context, [Outputs(f"{name}.{part}", outputs)], size, bias=True))
            for part, outputs in [("linear_fc1", size), ("linear_fc2", spec.out_hidden_size)]
        )

    def __call__(self, hidden: Tensor, buffers: EncoderBuffers, out: Tensor) -> None:
        units = buffers.by_token("hidden units", len(out), self.up.outputs)
        operand = buffers.by_token("operand", len(out), self.up.outputs, self.ops.operand_dtype)
        self.norm(hidden.view(-1, self.norm_size), operand.view(-1, self.norm_size))
        self.ops.linear(operand, self.up, units)
        self.ops.activate(units, PlainActivation.GELU, operand)
        self.ops.linear(operand, self.down, out)
