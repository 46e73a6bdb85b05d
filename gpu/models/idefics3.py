"""The image encoder of Idefics3 and SmolVLM: SigLIP on square tiles, and a linear layer. The text model is a Llama.

An image is cut into a grid of tiles, and one more shows all of it. Tokens between the tiles say where each lies.
"""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from torch import Tensor

from ...protocol.errors import ConfigError
from ...protocol.messages import ImageTile
from ..layers.context import LoadContext
from ..layers.full_attention import FullAttentionSpec
from ..layers.linear import replicated
from ..layers.norm import LayerNormSpec
from ..layers.vision_block import VisionBlockSpec
from .spec import ModelSpec, Size
from .vision import (
    CHANNELS,
    Channels,
    EncoderBuffers,
    ImageEncoder,
    PatchEmbedding,
    VisionSpec,
    make_tile,
    patch_coordinates,
)

if TYPE_CHECKING:
    from PIL.Image import Image

BORDER = "<fake_token_around_image>"


class Idefics3VisionSpec(VisionSpec, frozen=True, kw_only=True):
    processor_class = "Idefics3ImageProcessorPil"
    processor_options = "size", "do_image_splitting"
    placeholder = "<image>"

    scale_factor: Size
    image_size: Size
    num_channels: Channels
    num_hidden_layers: Size
    num_attention_heads: Size
    layer_norm_eps: float

    @property
    def merge_size(self) -> int:
        return self.scale_factor

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def block(self) -> VisionBlockSpec:
        return VisionBlockSpec(
            attention=FullAttentionSpec(hidden_size=self.hidden_size, heads=self.num_attention_heads),
            mlp=self.mlp("fc1", "fc2"),
            norm=LayerNormSpec(self.hidden_size, self.layer_norm_eps),
            attention_name="self_attn",
            norm_names=("layer_norm1", "layer_norm2"),
        )

    def check(self, processor: Any, text: ModelSpec) -> int:
        edge = processor.max_image_size["longest_edge"]
        if edge // self.patch_size != self.patches_per_side or self.patches_per_side % self.scale_factor:
            raise ConfigError(
                f"tiles of {edge} pixels do not fit an image_size of {self.image_size} "
                f"with a scale_factor of {self.scale_factor}"
            )
        return (self.patches_per_side // self.scale_factor) ** 2

    def cut(self, processor: Any, image: "Image") -> list[str | ImageTile]:
        result = processor([[image]], do_pad=False, return_row_col_info=True)
        tiles = map(self._tile, result["pixel_values"][0])
        pieces: list[str | ImageTile] = []
        rows = result["rows"][0][0]
        for row in range(rows):
            for column in range(result["cols"][0][0]):
                line_break = "\n" if row and not column else ""
                pieces += [f"{line_break}{BORDER}<row_{row + 1}_col_{column + 1}>", next(tiles)]
        gap = "\n\n" if rows else ""
        return [*pieces, f"{gap}{BORDER}<global-img>", next(tiles), BORDER]

    def _tile(self, pixels: NDArray[Any]) -> ImageTile:
        """From [channels, height, width]. What is left over beside the last whole patch is not read."""
        side = self.patches_per_side // self.scale_factor
        edge = self.patches_per_side * self.patch_size
        axis = side, self.scale_factor, self.patch_size
        by_token = pixels[:, :edge, :edge].reshape(CHANNELS, *axis, *axis).transpose(1, 4, 2, 5, 0, 3, 6)
        return make_tile(by_token, side, side)

    def load(self, context: LoadContext, text: ModelSpec) -> ImageEncoder:
        return Idefics3Encoder(context, self, text.hidden_size)


class SmolVlmVisionSpec(Idefics3VisionSpec, frozen=True, kw_only=True):
    """SmolVLM2 has a model_type and a processor of its own."""

    processor_class = "SmolVLMImageProcessorPil"


class Idefics3Encoder(ImageEncoder):
    def __init__(self, context: LoadContext, spec: Idefics3VisionSpec, output_size: int) -> None:
        self.ops = context.ops
        self.spec = spec
        name = "model.vision_model"
        self.patches = PatchEmbedding(context, f"{name}.embeddings.patch_embedding", spec)
        self.positions = context.table(
            f"{name}.embeddings.position_embedding.weight", spec.patches_per_side**2, spec.hidden_size
        )
        layers = range(spec.num_hidden_layers)
        self.blocks = [spec.block.load(context, f"{name}.encoder.layers.{layer}") for layer in layers]
        self.norm = spec.block.norm.load(context, f"{name}.post_layernorm")
        merged_size = spec.hidden_size * spec.scale_factor**2
        self.projection = replicated(context, "model.connector.modality_projection.proj", output_size, merged_size)

    def __call__(self, tile: ImageTile, buffers: EncoderBuffers, out: list[Tensor]) -> None:
        hidden = self.patches(tile, buffers)
        rows, columns = patch_coordinates(tile, self.spec.scale_factor)
        positions = rows * self.spec.patches_per_side + columns
        self.ops.gather(self.positions, buffers.upload("positions", positions), hidden, add=True)
        tiles = buffers.attention_tiles(len(hidden))
        for block in self.blocks:
            block(hidden, tiles, buffers.by_patch)
        normed = buffers.by_patch("normed", len(hidden), hidden.shape[1], self.ops.operand_dtype)
        self.ops.linear(self.norm(hidden, normed).view(len(tile), -1), self.projection, out[0])
