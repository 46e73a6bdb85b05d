"""An image in a file of this machine."""

import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote

from ....protocol.errors import ConfigError
from .sources import AS_DATA, UnreadableImageError, too_large

OPTION = "allowed_local_media_path"
FILE_URL = re.compile(r"file://(?:localhost)?(/.*)", re.IGNORECASE)


class AllowedFolder:
    def __init__(self, path: str | None) -> None:
        self._folder = Path(os.path.realpath(os.path.expanduser(path))) if path else None
        if self._folder and not os.path.isdir(self._folder):
            raise ConfigError(f"{OPTION} {path} is not a folder; check the path")

    def read(self, url: str, limit: int) -> bytes:
        if not self._folder:
            raise UnreadableImageError(f"is a local file, which needs the option {OPTION}; or else {AS_DATA}")
        given = FILE_URL.fullmatch(url)
        if not given or "\0" in unquote(given[1]):
            raise UnreadableImageError("has a file URL without an absolute path; write file:///folder/photo.jpg")
        try:
            path = Path(os.path.realpath(unquote(given[1], errors="surrogateescape")))
        except OSError:  # a link that we may not read
            path = None
        if not path or not path.is_relative_to(self._folder):  # the answer does not tell whether such a file exists
            raise UnreadableImageError(f"is not in the folder that {OPTION} allows")
        try:
            data = _read_without_links(self._folder, path, limit + 1)
        except OSError as error:
            raise UnreadableImageError(f"cannot be read: {error.strerror}") from None
        if len(data) > limit:
            raise too_large(limit)
        return data


def _read_without_links(folder: Path, path: Path, most_bytes: int) -> bytes:
    """The path had no link when it was checked. Whoever can write to the folder may have put one there since."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for name in path.relative_to(folder).parts:
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            inner = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise UnreadableImageError("is not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(most_bytes)
    finally:
        os.close(descriptor)
