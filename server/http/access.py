"""Who may call: clients that have the key, and pages from the listed origins."""

import hmac
import os

import quart

from ...protocol.config.server import ServerConfig
from ..api.errors import StatusError
from .live import FILES

KEY_VARIABLE = "ACTORS_ENGINE_API_KEY"
OPEN_TO_ALL = ("/health", *FILES)  # probes send no key, and the page asks for it


def find_key(options: ServerConfig) -> str | None:
    return options.api_key or os.environ.get(KEY_VARIABLE)


def require_key(app: quart.Quart, key: str) -> None:
    @app.before_request
    async def check() -> None:
        request = quart.request
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        is_known = any(hmac.compare_digest(given.encode("latin-1", "replace"), key.encode()) for given in offered)
        if not (is_known or request.path in OPEN_TO_ALL or request.method == "OPTIONS"):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise StatusError(401, message, "invalid_api_key")


def allow_origins(app: quart.Quart, origins: list[str]) -> None:
    allowed = {origin.rstrip("/") for origin in origins}

    @app.before_request
    async def check() -> None:
        """A browser sends a plain POST without asking first, so withholding the reply would not stop the work."""
        headers = quart.request.headers
        origin = headers.get("Origin")
        is_same_origin = origin is None or origin.partition("://")[2] == headers.get("Host")
        # A proxy may rewrite the host, but the browser still knows.
        is_same_origin |= headers.get("Sec-Fetch-Site") == "same-origin"
        if not (is_same_origin or allowed & {origin, "*"}):
            raise StatusError(403, f"the origin {origin!r:.200} may not call this server; list it in --allowed_origins")

    @app.after_request
    async def permit(response: quart.Response) -> quart.Response:
        headers = quart.request.headers
        response.vary.add("Origin")
        if "Origin" in headers and allowed & {headers["Origin"], "*"}:
            response.headers["Access-Control-Allow-Origin"] = headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id, X-Ignored-Fields"
            if quart.request.method == "OPTIONS":
                response.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
                response.headers["Access-Control-Allow-Headers"] = headers.get("Access-Control-Request-Headers", "")
                response.headers["Access-Control-Max-Age"] = "600"
        return response
