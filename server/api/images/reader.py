"""Reads all the images of a request, within the limits of size and time."""

from collections.abc import Sequence
from typing import Any

from ....protocol.config.server import ChatConfig
from ....protocol.errors import RequestError
from ....protocol.vision import MAX_IMAGE_BYTES
from ...engine.cancellation import Wait, announce_wait, check_cancelled
from .inline import decode_base64, decode_data_url
from .local import AllowedFolder
from .sources import AS_DATA, ImageSource, UnreadableImageError
from .web import AllowedHosts, download_deadline

MAX_URL_CHARACTERS = 8192  # other than a data URL's
MAX_TOTAL_BYTES = 64 * 2**20  # of all the images of a request


class ImageReader:
    def __init__(self, options: ChatConfig) -> None:
        self._hosts = AllowedHosts(options.allowed_media_domains or ())
        self._folder = AllowedFolder(options.allowed_local_media_path)

    def read_all(self, sources: Sequence[ImageSource]) -> list[Any]:
        """Returns each image's file, or the image itself if it came from Python."""
        announce_wait(Wait.DOWNLOAD if any(map(_is_on_the_web, sources)) else Wait.IMAGE_WORKER)
        deadline = download_deadline()
        size = 0
        for number, source in enumerate(sources, 1):
            check_cancelled()
            try:
                if source.image is None:
                    source.image = self._read(source, deadline)
            except UnreadableImageError as error:
                raise RequestError(f"image {number} {error}", "prompt") from None
            size += len(source.image) if isinstance(source.image, bytes) else 0
            if size > MAX_TOTAL_BYTES:
                raise RequestError(f"the images have over {MAX_TOTAL_BYTES} bytes together; send fewer", "prompt")
        return [source.image for source in sources]

    def _read(self, source: ImageSource, deadline: float) -> Any:
        if source.kind == "file_id":
            raise UnreadableImageError(f"is named by a file_id, but no files are stored here; {AS_DATA}")
        if source.value in (None, ""):
            raise UnreadableImageError(f"has neither data nor a URL; {AS_DATA}")
        if source.kind == "pillow":
            return source.value
        if source.kind == "base64":
            return decode_base64(source.value)
        scheme = _scheme(source.value)
        if scheme == "data":
            return decode_data_url(source.value)
        if scheme not in ("file", "http", "https"):
            raise UnreadableImageError(f"has a URL that begins with none of data:, https:, http: and file:; {AS_DATA}")
        if len(source.value) > MAX_URL_CHARACTERS:
            raise UnreadableImageError(f"has a URL of more than {MAX_URL_CHARACTERS} characters")
        if scheme == "file":
            return self._folder.read(source.value, MAX_IMAGE_BYTES)
        return self._hosts.download(source.value, MAX_IMAGE_BYTES, deadline)


def _is_on_the_web(source: ImageSource) -> bool:
    return source.kind == "url" and _scheme(source.value or "") in ("http", "https")


def _scheme(url: str) -> str:
    scheme, colon, _ = url[: len("https:")].partition(":")
    return scheme.lower() if colon else ""
