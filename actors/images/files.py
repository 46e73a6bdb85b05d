"""Opening an image's file. Only the worker does this, since the file may be made to harm its reader."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from ...protocol.vision import IMAGE_FORMATS, MAX_IMAGE_PIXELS


class ImageError(Exception):
    """Its message completes a sentence that begins "image 1"."""


def open_upright(file: bytes) -> Image.Image:
    """As a viewer shows it: turned as the camera has noted, and on white where it is transparent."""
    try:
        image = Image.open(io.BytesIO(file), formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise ImageError(f"is damaged, or is in none of these formats: {', '.join(IMAGE_FORMATS)}") from None
    if image.width * image.height > MAX_IMAGE_PIXELS:  # so far, only the header has been read
        raise ImageError(f"has {image.width} x {image.height} pixels, but the limit is {MAX_IMAGE_PIXELS:,}; reduce it")
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _in_rgb(image)


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow would clip its values, and leave it white
        image = image.point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
