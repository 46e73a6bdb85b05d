"""The ways in which a message can give an image."""

from dataclasses import dataclass
from typing import Any, Literal

AS_DATA = "send it as data, in a URL such as data:image/jpeg;base64,..."


@dataclass
class ImageSource:
    kind: Literal["url", "base64", "pillow", "file_id"]
    value: Any
    detail: str | None = None  # the resolution that OpenAI's clients ask for
    image: Any = None  # once it has been read: a turn that is too long may be tried several times


class UnreadableImageError(Exception):
    """Its message goes on from the image's name, as in "image 2 is not valid base64"."""


def too_large(limit: int) -> UnreadableImageError:
    return UnreadableImageError(f"has more than {limit} bytes, which is the limit; send a smaller file")
