"""What the file of every family that reads images provides, and the parts that their encoders share.

An image is cut into tiles, which are encoded one at a time. A tile is a grid of tokens, and a token is a square of
patches. A token's patches are adjacent rows in the encoder, so merging them moves nothing.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from ...protocol.messages import ImageTile
from ..buffers import Buffers
from ..kernels.interface import Kernels
from ..layers.activations import parse_plain_activation
from ..layers.context import LoadContext
from ..layers.full_attention import encoder_tiles
from ..layers.linear import as_operand
from ..layers.plain_mlp import PlainMlpSpec
from ..layers.vision_block import VisionBlockSpec
from ..weights.stored import MatrixSource, Stored
from .spec import ModelSpec, Size

if TYPE_CHECKING:
    from PIL.Image import Image

CHANNELS = 3
Channels = Literal[3]
ByChannel = tuple[float, float, float]


class PixelScaling(Struct, frozen=True):
    """What the image processor would do to a byte. The runner does it, so that pixels travel as bytes."""

    factor: float
    mean: ByChannel
    deviation: ByChannel

    def table(self) -> NDArray[np.float32]:
        """[channels, 256], rounded as transformers does."""
        scaled = (np.arange(256) * self.factor).astype(np.float32)
        mean, deviation = (np.array(values, np.float32)[:, None] for values in (self.mean, self.deviation))
        return (scaled - mean) / deviation


class VisionSpec(Struct, frozen=True, kw_only=True):
    """Each field but the first two is a key of config.json: of its `vision_config`, or else of its top level."""

    processor_class: ClassVar[str]  # transformers'
    processor_options: ClassVar[tuple[str, ...]]  # those of `mm_processor_kwargs` that it heeds
    placeholder: ClassVar[str]

    scaling: PixelScaling
    most_tokens: Size = 1  # of a tile

    image_token_id: int
    hidden_size: Size
    intermediate_size: Size
    hidden_act: str
    patch_size: Size

    @property
    def merge_size(self) -> int:
        """A token has so many patches along each side."""
        raise NotImplementedError

    @property
    def block(self) -> VisionBlockSpec:
        """All of the encoder's are alike."""
        raise NotImplementedError

    def check(self, processor: Any, text: ModelSpec) -> int:
        """Raises unless the three fit together. Returns how many tokens the processor's largest tile has."""
        raise NotImplementedError

    def cut(self, processor: Any, image: "Image") -> list[str | ImageTile]:
        """What takes the place of an image's token in a prompt. The processor neither rescales nor normalises."""
        raise NotImplementedError

    def load(self, context: LoadContext, text: ModelSpec) -> "ImageEncoder":
        raise NotImplementedError

    def mlp(self, up_name: str, down_name: str) -> PlainMlpSpec:
        return PlainMlpSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            activation=parse_plain_activation(self.hidden_act),
            bias=True,
            up_name=up_name,
            down_name=down_name,
        )

    @property
    def blank_tile(self) -> ImageTile:
        """Of one token, to warm the kernels up."""
        return make_tile(np.zeros(CHANNELS * (self.patch_size * self.merge_size) ** 2), 1, 1)

    @property
    def levels(self) -> int:
        """How many vectors the encoder makes for each token. `ImageRows` says what becomes of them."""
        return 1

    def rope_axes(self, text: ModelSpec, pairs: int) -> list[int] | None:
        """With multimodal RoPE, which coordinate turns each pair of a head: 0 the time, 1 the row, 2 the column."""
        return None


def make_tile(patches: NDArray[Any], rows: int, columns: int) -> ImageTile:
    pixels = patches.astype(np.uint8).tobytes()
    return ImageTile(hashlib.sha256(f"{rows} {columns} ".encode() + pixels).digest(), rows, columns, pixels)


def patch_coordinates(tile: ImageTile, merge_size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and the column of each of the tile's patches."""
    token_rows, token_columns, rows, columns = np.indices([tile.rows, tile.columns, merge_size, merge_size])
    return (token_rows * merge_size + rows).ravel(), (token_columns * merge_size + columns).ravel()


class EncoderBuffers(NamedTuple):
    ops: Kernels
    by_patch: Buffers
    by_token: Buffers

    def upload(self, name: str, values: NDArray[Any]) -> Tensor:
        """Something for each patch."""
        dtype = torch.float32 if values.dtype.kind == "f" else torch.int32
        tensor = self.by_patch(name, len(values), math.prod(values.shape[1:]), dtype).view(values.shape)
        self.ops.device.writer(tensor)[:] = values
        return tensor

    def attention_tiles(self, patches: int) -> Tensor:
        return self.upload("tiles", np.array(encoder_tiles([patches])))


class ImageEncoder(ABC):
    @abstractmethod
    def __call__(self, tile: ImageTile, buffers: EncoderBuffers, out: list[Tensor]) -> None:
        """`out` has a [tokens, hidden size] for each level."""


class PatchEmbedding:
    """A convolution whose steps are as long as its kernel, and so a linear layer."""

    def __init__(self, context: LoadContext, name: str, spec: VisionSpec, frames: int | None = None) -> None:
        """One that is made for videos gets the image in each of its `frames`."""
        self.ops = context.ops
        self.values = spec.scaling.table()
        self.area = spec.patch_size**2
        self.frames = frames or 1
        shape = [spec.hidden_size, CHANNELS, *([frames] if frames else []), spec.patch_size, spec.patch_size]
        weight = context.weights.tensor(f"{name}.weight", *shape).flatten(1)
        source = MatrixSource(len(weight), weight.shape[1], None, lambda rows, columns: weight[rows, columns])
        self.matrix = self.ops.pack(Stored.of(source, self.ops.dtype), context.vector(f"{name}.bias", spec.hidden_size))

    def __call__(self, tile: ImageTile, buffers: EncoderBuffers) -> Tensor:
        """Returns the residual stream."""
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(-1, CHANNELS, 1, self.area)
        scaled = np.stack([self.values[channel][pixels[:, channel]] for channel in range(CHANNELS)], axis=1)
        x = buffers.upload("pixels", scaled.repeat(self.frames, axis=2).reshape(len(pixels), -1))
        hidden = buffers.by_patch("hidden", len(x), self.matrix.outputs)
        self.ops.linear(as_operand(self.ops, x, buffers.by_patch), self.matrix, hidden)
        return hidden
