"""An image on a web server."""

import re
import ssl
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import httpx2
import trio

from ....protocol.errors import ConfigError, first_line
from .sources import AS_DATA, UnreadableImageError, too_large

OPTION = "allowed_media_domains"
MAX_REDIRECTS = 5
DOWNLOAD_SECONDS = 20.0  # for all the images of a request
DEFAULT_PORTS = {"http": 80, "https": 443}
ENTRY = re.compile(r"(?P<below>\*\.)?(?P<host>[\w-]+(\.[\w-]+)*|\[[0-9a-fA-F:]+\])(:(?P<port>\d{1,5}))?")
# A compressed reply could grow without bound, and images gain nothing from it.
HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "actors-engine"}


class HostPattern(NamedTuple):
    host: bytes
    port: int | None
    is_wildcard: bool

    @classmethod
    def parse(cls, text: str) -> "HostPattern":
        try:
            if found := ENTRY.fullmatch(text):
                host = httpx2.URL(f"http://{found['host']}").raw_host
                return cls(host, int(found["port"]) if found["port"] else None, bool(found["below"]))
        except httpx2.InvalidURL:
            pass
        raise ConfigError(f"{OPTION} has {text!r}; write a host, as in example.com, *.example.com or localhost:8080")

    def matches(self, url: httpx2.URL) -> bool:
        is_host = url.raw_host.endswith(b"." + self.host) if self.is_wildcard else url.raw_host == self.host
        return is_host and self.port in (None, url.port or DEFAULT_PORTS[url.scheme])


class AllowedHosts:
    def __init__(self, entries: Iterable[str]) -> None:
        self._patterns = list(map(HostPattern.parse, entries))

    def download(self, url: str, limit: int, deadline: float) -> bytes:
        # httpx2 limits each wait, but only cancellation limits their sum. The caller's thread may have a loop already.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(trio.run, self._download, url, limit, max(deadline - time.monotonic(), 0)).result()

    async def _download(self, text: str, limit: int, seconds: float) -> bytes:
        with trio.move_on_after(seconds):
            try:
                return await self._follow_redirects(httpx2.URL(text), limit)
            except (httpx2.InvalidURL, UnicodeError):
                raise UnreadableImageError("has a URL that is not valid, or is redirected to one") from None
            except (httpx2.HTTPError, OSError) as error:
                raise UnreadableImageError(f"could not be downloaded: {_first_cause(error)}") from None
        raise UnreadableImageError(f"did not arrive within the {DOWNLOAD_SECONDS:g} s that all downloads may take")

    async def _follow_redirects(self, url: httpx2.URL, limit: int) -> bytes:
        self._check(url, "is on")
        async with httpx2.AsyncClient(headers=HEADERS, timeout=None, verify=_certificates()) as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", url) as response:
                    if not response.next_request:
                        return await _read_body(response, limit)
                    url = response.next_request.url
                self._check(url, "is redirected to")
        raise UnreadableImageError(f"is redirected more than {MAX_REDIRECTS} times")

    def _check(self, url: httpx2.URL, verb: str) -> None:
        """Takes the very object that is then requested, so that no second parser can read another host from it."""
        if url.scheme not in DEFAULT_PORTS or not url.raw_host or not 0 <= (url.port or 0) < 2**16:
            raise UnreadableImageError("has a URL that is not valid, or is redirected to one")
        if not any(pattern.matches(url) for pattern in self._patterns):
            raise UnreadableImageError(
                f"{verb} {url.netloc.decode():.200}, which {OPTION} does not list; list it, or {AS_DATA}"
            )


def download_deadline() -> float:
    return time.monotonic() + DOWNLOAD_SECONDS


async def _read_body(response: httpx2.Response, limit: int) -> bytes:
    if response.status_code != httpx2.codes.OK:
        raise UnreadableImageError(f"could not be downloaded: its server answered with status {response.status_code}")
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise UnreadableImageError("could not be downloaded: its server compressed it, against the request")
    if int(response.headers.get("Content-Length", 0)) > limit:
        raise too_large(limit)
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        if len(data) > limit:
            raise too_large(limit)
    return bytes(data)


def _first_cause(error: BaseException) -> str:
    """An error of TLS is wrapped in several that say nothing."""
    while not str(error) and (inner := error.__cause__ or error.__context__):
        error = inner
    return first_line(error)


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
