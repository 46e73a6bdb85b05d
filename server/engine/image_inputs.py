"""The images of a prompt that is given as a mapping, as in TensorRT-LLM and vLLM. Each becomes the bytes of a file."""

import io
import os
from collections.abc import Mapping
from typing import Any

from ...protocol.errors import RequestError, first_line
from ...protocol.vision import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from .images import PARAM, Images

KEY = "multi_modal_data"
UNSUPPORTED = {
    "mm_processor_kwargs": "give it to the engine when it starts",
    "multi_modal_embeddings": "give the images themselves",
}
PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"


def image_files(prompt: Mapping[str, Any], images: Images) -> list[bytes]:
    for key, remedy in UNSUPPORTED.items():
        if prompt.get(key):
            raise RequestError(f"{key} is not supported in a prompt; {remedy}", key)
    data = prompt.get(KEY)
    if data is None:
        return []
    if not isinstance(data, Mapping):
        raise RequestError(f'{KEY} must be a mapping, such as {{"image": [image]}}', KEY)
    for kind, items in data.items():
        if kind != "image" and _listed(items):
            raise RequestError(f"{KEY} holds {kind!r}, which is not supported; only 'image' is", KEY)
    given = _listed(data.get("image"))
    images.check_count(len(given))
    return [_as_file(image, f"image {number}") for number, image in enumerate(given, 1)]


def _listed(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) or getattr(items, "ndim", 0) == 4 else [items]


def _as_file(image: Any, name: str) -> bytes:
    try:
        if isinstance(image, os.PathLike):
            with open(image, "rb") as file:
                image = file.read(MAX_IMAGE_BYTES + 1)
        if not isinstance(image, bytes | bytearray):
            return _as_png(image, name)
    except RequestError:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise RequestError(f"{name} cannot be read: {first_line(error)}", PARAM) from None
    if len(image) > MAX_IMAGE_BYTES:
        raise RequestError(f"{name} is larger than {MAX_IMAGE_BYTES // 2**20} MiB; reduce it", PARAM)
    return bytes(image)


def _as_png(image: Any, name: str) -> bytes:
    """Of an object that the caller has made. It is not compressed, since that would only take time."""
    from PIL import Image, ImageOps  # a server never gets here

    if hasattr(image, "ndim"):
        image = Image.fromarray(_as_bytes_by_pixel(image))
    if not isinstance(image, Image.Image):
        raise RequestError(
            f"{name} is a {type(image).__name__}; give a PIL image, an array, a pathlib.Path or a file's bytes", PARAM
        )
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise RequestError(
            f"{name} has {image.width} x {image.height} pixels, but the limit is {MAX_IMAGE_PIXELS:,}; reduce it", PARAM
        )
    upright = ImageOps.exif_transpose(image)
    file = io.BytesIO()
    (upright if upright.mode in PNG_MODES else upright.convert("RGB")).save(file, "PNG", compress_level=0)
    return file.getvalue()


def _as_bytes_by_pixel(given: Any) -> Any:
    """TensorRT-LLM's tensors have the channels first, and values from 0 to 1."""
    import numpy as np

    array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (3, 4):
        array = array[0] if len(array) == 1 else array.transpose(1, 2, 0)
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f" or not 0 <= array.min() <= array.max() <= 1:
        raise ValueError("an array must hold uint8, or floats from 0 to 1")
    return (array * 255).round().astype(np.uint8)
