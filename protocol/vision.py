"""What the rest of the engine knows of a model's image encoder, and the limits of an image."""

from msgspec import Struct

MAX_IMAGE_BYTES = 2**25  # of a file
MAX_IMAGE_PIXELS = 2**26  # before it is resized
MAX_PROMPT_PIXELS = 2**25  # of all images after they are resized; a router sends them in one message
MAX_QUEUED_IMAGE_BYTES = 2**31  # of all open requests, whose images are held as three bytes a pixel
MAX_DECODING_SECONDS = 20
MAX_DECODING_BYTES = 2**31
IMAGE_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP"  # by Pillow's names


class Vision(Struct, frozen=True, kw_only=True):
    family: str  # the model_type of the wrapper around the text model
    resolved_config: str  # JSON with all defaults filled in, which only the family's file can read
    processor_config: str  # JSON: the arguments of transformers' image processor
    image_token: int  # stands for an image in a prompt as it is given, and then at each position that the image takes
    placeholder: str  # the text with which the chat template writes that token
    most_images: int = 0  # in a prompt; the front process takes it from the options
