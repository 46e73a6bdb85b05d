"""The guard for routes that change the server, or read a path on it."""

import functools
from collections.abc import Awaitable, Callable

import quart

from ...protocol.config.server import ServerConfig
from ...protocol.errors import ConfigError
from ..api.errors import StatusError
from ..engine.identity import is_loopback
from .access import KEY_VARIABLE, find_key

View = Callable[[], Awaitable[quart.Response]]


class AdminRoutes:
    """Routes that are off unless the option `flag` is set, and that need the API key beyond loopback."""

    def __init__(self, app: quart.Quart, options: ServerConfig, flag: str, is_enabled: bool) -> None:
        self._app = app
        self._flag = flag
        self._is_enabled = is_enabled
        self._has_key = bool(find_key(options))
        if is_enabled and not self._has_key and not is_loopback(options.host):
            raise ConfigError(
                f"{flag} lets clients change the server, and the host {options.host!r} is beyond loopback; "
                f"set api_key or {KEY_VARIABLE}"
            )

    def route(self, *paths: str, method: str = "POST") -> Callable[[View], View]:
        def add(view: View) -> View:
            @functools.wraps(view)
            async def guarded() -> quart.Response:
                self._check()
                return await view()

            for path in paths:
                self._app.add_url_rule(path, path, guarded, methods=[method])
            return view

        return add

    def permits_this_request(self) -> bool:
        """For a field that has the powers of such a route."""
        return self._is_enabled and not self._is_from_any_page()

    def _is_from_any_page(self) -> bool:
        """Any site's page can reach a server on loopback."""
        return "Origin" in quart.request.headers and not self._has_key

    def _check(self) -> None:
        """The key, if there is one, has been checked as for every route."""
        request = quart.request
        if not self._is_enabled:
            raise StatusError(403, f"{request.path} needs a server that was started with --{self._flag}")
        if self._is_from_any_page():
            raise StatusError(403, f"a web page may call {request.path} only on a server with an API key")
