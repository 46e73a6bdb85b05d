"""What the front process asks of the worker that decodes images, and the answers."""

from ..vision import Vision
from .base import Message
from .request import ImageTile


class Decode(Message, frozen=True):
    file: bytes


class Decoding(Message, frozen=True):
    """The work on the image has begun. If no answer follows, the fault lies in the image."""


class Decoded(Message, frozen=True):
    pieces: tuple[str | ImageTile, ...]  # what takes the place of the image's token in a prompt

    @property
    def nbytes(self) -> int:
        return sum(len(piece.pixels) for piece in self.pieces if isinstance(piece, ImageTile))


class Undecodable(Message, frozen=True):
    cause: str  # it completes a sentence that begins "image 1"


class StartDecoder(Message, frozen=True):
    vision: Vision
    seconds: float  # for each image
    memory: int  # likewise, in bytes


FromDecoder = Decoding | Decoded | Undecodable
