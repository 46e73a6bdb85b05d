"""OpenTelemetry spans: one for each request, and within it one for each phase. It needs the `otel` extra.

They are made from a request's times once it has ended, so nothing is added to the work on a token.
"""

import os
import time
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..api.base_reply import BaseReply
from .exchanges import Exchange

EXPORT_SECONDS = 2.0  # for one batch; a receiver that is down must not hold up a shutdown
Attributes = dict[str, str | int | float | list[str]]


class SpanSender:
    def __init__(self, endpoint: str) -> None:
        """An address with a path gets OTLP over HTTP, and one without gets gRPC."""
        address = urlsplit(endpoint)
        exporter: GrpcExporter | HttpExporter
        if address.path.strip("/"):
            exporter = HttpExporter(endpoint, timeout=EXPORT_SECONDS)
        else:
            exporter = GrpcExporter(address.netloc, insecure=address.scheme != "https", timeout=EXPORT_SECONDS)
        name = os.environ.get("OTEL_SERVICE_NAME") or "actors-engine"
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("actors_engine")

    def send(self, exchange: Exchange) -> None:
        ended = time.time_ns()
        began = ended - _nanoseconds(time.monotonic() - exchange.began)
        caller = {name: value for name in ("traceparent", "tracestate") if (value := exchange.header(name))}
        attributes: Attributes = {
            "url.path": exchange.scope["path"][:200],
            "http.response.status_code": exchange.outcome,
            "gen_ai.request.id": exchange.request_id,
        }
        if exchange.reply:
            attributes |= _of_reply(exchange.reply)
        parent = TraceContextTextMapPropagator().extract(caller)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, attributes, start_time=began)
        if exchange.error:
            span.set_status(StatusCode.ERROR, str(exchange.error))
        if exchange.reply:
            for name, phase in exchange.reply.usage.phases().items():
                start = began + _nanoseconds(phase.start)
                child = self._tracer.start_span(name, set_span_in_context(span), start_time=start)
                child.end(began + _nanoseconds(phase.end))
        span.end(ended)

    def close(self) -> None:
        """Sends what is left."""
        self._provider.shutdown()


def _of_reply(reply: BaseReply) -> Attributes:
    """Under vLLM's names, where it has one."""
    usage = reply.usage
    attributes: Attributes = {
        "gen_ai.response.id": reply.id,
        "gen_ai.response.model": reply.service.name,
        "gen_ai.response.finish_reasons": sorted(set(usage.endings)),
        "gen_ai.usage.prompt_tokens": usage.prompt,
        "gen_ai.usage.completion_tokens": usage.generated,
        "gen_ai.latency.e2e": usage.ended,
    }
    if usage.first_token is not None:
        attributes["gen_ai.latency.time_to_first_token"] = usage.first_token
        attributes["gen_ai.latency.time_in_queue"] = usage.queued
    return attributes


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
