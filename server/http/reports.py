"""What is told of each HTTP request once it has ended: a line in the log, a count if it failed, and its spans."""

import logging
import time
from typing import TYPE_CHECKING
from urllib.parse import quote

from ..api.service import ApiService
from ..log import log, with_fields
from .exchanges import Exchange

if TYPE_CHECKING:
    from .spans import SpanSender

PROBES = ("/health", "/health_generate", "/metrics", "/prometheus/metrics", "/live")
MAX_CAUSE_CHARACTERS = 300


class Reporter:
    def __init__(self, service: ApiService, spans: "SpanSender | None" = None) -> None:
        self._service = service
        self._spans = spans

    def __call__(self, exchange: Exchange) -> None:
        if exchange.scope["path"] in PROBES:
            _log(logging.DEBUG, exchange)
            return
        if exchange.error:
            self._service.errors[exchange.outcome] += 1
            _log(logging.ERROR if exchange.outcome >= 500 else logging.WARNING, exchange)
        else:
            _log(logging.INFO, exchange)
        if self._spans and exchange.scope["method"] == "POST":
            self._spans.send(exchange)


def _log(level: int, exchange: Exchange) -> None:
    if not log.isEnabledFor(level):
        return
    scope = exchange.scope
    fields: dict[str, object] = {
        "status": exchange.outcome,
        "seconds": round(time.monotonic() - exchange.began, 3),
        "client": (scope.get("client") or "-")[0],
        "request_id": exchange.request_id,
    }
    if reply := exchange.reply:
        if reply.id != exchange.request_id:
            fields["reply_id"] = reply.id
        fields |= reply.usage.log_fields()
    if exchange.error:
        fields["error"] = str(exchange.error)[:MAX_CAUSE_CHARACTERS]
    method = quote(scope["method"][:16])
    path = quote(scope["path"][:200], errors="replace")
    log.log(level, "%s %s", method, path, extra=with_fields(fields))
