"""The options for images. Their names are vLLM's."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .options import Count, doc


class MediaLimits(Struct, kw_only=True):
    """How many items of each kind a prompt may hold."""

    image: Annotated[
        int, Meta(ge=0, le=4096), doc("The maximum number of images in a prompt. 0 works like `language_model_only`.")
    ] = 32
    video: Annotated[Literal[0], doc("Videos are not supported, so only 0 is accepted.")] = 0
    audio: Annotated[Literal[0], doc("Sound is not supported, so only 0 is accepted.")] = 0


class ImageProcessorOptions(Struct, kw_only=True):
    """Settings that replace those of the checkpoint's image processor."""

    min_pixels: Annotated[Count | None, doc("For Qwen's models: a smaller image is enlarged to so many pixels.")] = None
    max_pixels: Annotated[Count | None, doc("For Qwen's models: a larger image is reduced to so many pixels.")] = None
    do_image_splitting: Annotated[
        bool | None, doc("For Idefics3 and SmolVLM: if false, an image is reduced to a single tile.")
    ] = None
    size: Annotated[
        dict[Literal["shortest_edge", "longest_edge"], Count] | None,
        doc('The `size` of transformers\' image processor, such as `{"longest_edge": 1024}`.'),
    ] = None
