"""The images that are named on the command line, or in the terminal's chat. Naming one allows it to be read."""

import base64
import contextlib
import os
import shlex
from urllib.parse import urlsplit

from ...protocol.config.server import ChatConfig
from ...protocol.errors import RequestError
from ...protocol.vision import MAX_IMAGE_BYTES
from ..api.bodies import Json
from ..api.images.sources import UnreadableImageError, too_large
from ..api.images.web import AllowedHosts, download_deadline


def read_image(name: str, options: ChatConfig) -> bytes:
    if not name:
        raise RequestError("name the image's file or its URL")
    try:
        return _download(name, options) if name.lower().startswith(("http://", "https://")) else _read_file(name)
    except UnreadableImageError as error:
        raise RequestError(f"the image {name} {error}") from None


def as_part(image: bytes) -> Json:
    return {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(image).decode()}"}


def _download(url: str, options: ChatConfig) -> bytes:
    """A redirect to another host still needs the option."""
    allowed = options.allowed_media_domains or ()
    hosts = AllowedHosts(allowed)
    with contextlib.suppress(ValueError):  # the download says what is wrong with the URL
        hosts = AllowedHosts([*allowed, urlsplit(url).netloc.rpartition("@")[2]])
    return hosts.download(url, MAX_IMAGE_BYTES, download_deadline())


def _read_file(name: str) -> bytes:
    if not os.path.exists(name):
        with contextlib.suppress(ValueError):
            (name,) = shlex.split(name)  # a terminal quotes a file that is dropped on it
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise UnreadableImageError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise too_large(MAX_IMAGE_BYTES)
    return data
