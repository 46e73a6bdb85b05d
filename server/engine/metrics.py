"""Metrics, under TensorRT-LLM's names so that its dashboards keep working."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import structs
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...actors.statistics import RouterStatistics, Statistics
from . import vllm_metrics
from .runtime import Runtime
from .usage import Usage

Readings = dict[str, tuple[str, float]]  # by name: the help text and the value
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
LABELS = ("model_name", "engine_type")
ENGINE_TYPE = "actors-engine"
DURATIONS = {
    "e2e_request_latency": "From a request's arrival to its end.",
    "time_to_first_token": "From a request's arrival to its first token.",
    "time_per_output_token": "A request's mean time for each token after the first.",
    "request_input_time": "From a request's arrival to its entry into the queue: upload, template and tokenizer.",
    "request_queue_time": "From a request's entry into the queue to its first step.",
    "request_prefill_time": "From a request's first step to its first token.",
    "request_decode_time": "From a request's first token to its end.",
    "request_inference_time": "From a request's first step to its end.",
}
LENGTHS = {  # by the field of `Usage`
    "prompt": ("request_prompt", "Tokens in a request's prompts."),
    "generated": ("request_generation", "Tokens that were generated for a request."),
}
COUNTERS = {  # by the field of `Usage`
    "prompt": ("prompt", "Tokens of prompts."),
    "cached": ("prompt_cached", "Tokens of prompts that came from the cache."),
    "generated": ("generation", "Tokens that were generated."),
    "drafted": ("spec_decode_num_draft", "Draft tokens that were checked."),
    "accepted": ("spec_decode_num_accepted", "Draft tokens that were accepted."),
}


class TokenGaps:
    """Measures the time between one request's tokens. Those that arrive together share the wait equally."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._last_token: dict[int, float] = {}  # by choice

    def add(self, choice: int, tokens: int) -> None:
        now = time.monotonic()
        waited = now - self._last_token.get(choice, now)
        gaps = tokens if choice in self._last_token else tokens - 1  # none precedes the first token
        for _ in range(gaps):
            self._histogram.observe(waited / gaps)
        self._last_token[choice] = now


class Metrics:
    def __init__(self, runtime: Runtime, model: str, errors: Mapping[int, int], as_vllm: bool = False) -> None:
        """`errors` counts failed requests by their status."""
        self._runtime = runtime
        self._errors = errors
        self._as_vllm = as_vllm
        self._labels = (model, ENGINE_TYPE)
        registry = self._recorded = CollectorRegistry()
        self._finished = Counter(
            "trtllm_request_success", "Choices that have ended.", (*LABELS, "finished_reason"), registry=registry
        )

        def labelled(kind: Any, name: str, text: str, **options: Any) -> Any:
            return kind(f"trtllm_{name}", text, LABELS, registry=registry, **options).labels(*self._labels)

        self._seconds = {
            name: labelled(Histogram, f"{name}_seconds", text, buckets=SECONDS) for name, text in DURATIONS.items()
        }
        self._lengths = {
            key: labelled(Histogram, f"{name}_tokens", text, buckets=TOKENS) for key, (name, text) in LENGTHS.items()
        }
        self._tokens = {key: labelled(Counter, f"{name}_tokens", text) for key, (name, text) in COUNTERS.items()}
        if as_vllm:
            self._gaps = labelled(Histogram, "inter_token_latency_seconds", "Between two tokens.", buckets=SECONDS)

    def token_gaps(self) -> TokenGaps | None:
        """Only vLLM has this metric, and it costs something for every token."""
        return TokenGaps(self._gaps) if self._as_vllm else None

    def record(self, usage: Usage) -> None:
        for reason in usage.endings:
            self._finished.labels(*self._labels, reason).inc()
        for name, counter in self._tokens.items():
            counter.inc(getattr(usage, name))
        for name, histogram in self._lengths.items():
            histogram.observe(getattr(usage, name))
        self._seconds["e2e_request_latency"].observe(usage.ended)
        phases = usage.phases()
        for name, phase in phases.items():
            self._seconds[f"request_{name}_time"].observe(phase.seconds)
        if usage.first_token is not None:
            self._seconds["time_to_first_token"].observe(usage.first_token)
            self._seconds["request_inference_time"].observe(usage.ended - phases["prefill"].start)
            if (later := usage.generated / len(usage.endings) - 1) > 0:
                self._seconds["time_per_output_token"].observe(phases["decode"].seconds / later)

    def as_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        families = [*self._recorded.collect(), self._failures(), *self._readings()]
        return vllm_metrics.renamed(families) if self._as_vllm else families

    def _failures(self) -> Metric:
        labels = (*LABELS, "http_code")
        family = CounterMetricFamily("trtllm_request_error", "Requests that were refused or failed.", labels=labels)
        for status, count in sorted(self._errors.items()):
            family.add_metric((*self._labels, str(status)), count)
        return family

    def _readings(self) -> Iterator[Metric]:
        """What is read off the engine at each scrape."""
        now = self._runtime.statistics()
        gauges, counters = _of_engine(now) if isinstance(now, Statistics) else _of_router(now)
        gauges["num_requests_running"] = "Sequences that run.", now.running
        gauges["num_requests_waiting"] = "Sequences that wait.", now.waiting
        for kind, readings in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (text, value) in readings.items():
                family = kind(f"trtllm_{name}", text, labels=LABELS)
                family.add_metric(self._labels, value)
                yield family


def _of_engine(now: Statistics) -> tuple[Readings, Readings]:
    return {
        "kv_cache_hit_rate": ("The share of admitted tokens that were cached.", now.counters.hit_rate),
        "kv_cache_utilization": ("The share of blocks in use.", now.used_blocks / max(now.blocks, 1)),
    }, {
        "iterations": ("Steps.", now.counters.steps),
        "preemptions": ("Sequences that gave up their blocks.", now.preemptions),
        "kv_cache_evictions": ("Cached blocks that made way.", now.evictions),
        "runner_restarts": ("Runners that replaced another.", now.restarts),
        "kv_transfer_sent_bytes": ("Of blocks that other servers pulled.", now.traffic.sent_bytes),
        "kv_transfer_received_bytes": ("Of blocks that were pulled from others.", now.traffic.received_bytes),
        "kv_transfer_failures": ("Pulls that failed.", now.traffic.failed_pulls),
    }


def _of_router(now: RouterStatistics) -> tuple[Readings, Readings]:
    return {
        "router_servers_up": ("Servers that are linked.", sum(load is not None for load in now.servers.values()))
    }, {
        "router_handed_over": ("Sequences that went from a context server to a generation server.", now.handed_over),
        "router_context_skipped": ("Those whose generation server had most of the prompt.", now.context_skipped),
        "router_context_given_up": ("Those whose context server was lost or slow.", now.context_given_up),
        "router_resumed": ("Those that went on after losing their generation server.", now.resumed),
    }


def iteration_record(now: Statistics | RouterStatistics) -> dict[str, Any]:
    """As TensorRT-LLM's `/metrics` and `get_stats` have it."""
    if isinstance(now, RouterStatistics):
        return structs.asdict(now)
    return {
        "iter": now.counters.steps,
        "iterLatencyMS": now.counters.last_step_seconds * 1000,
        "gpuMemUsage": now.pool_bytes,
        "numActiveRequests": now.running,
        "numQueuedRequests": now.waiting,
        "kvCacheStats": {
            "maxNumBlocks": now.blocks,
            "freeNumBlocks": now.blocks - now.used_blocks,
            "usedNumBlocks": now.used_blocks,
            "tokensPerBlock": now.tokens_per_block,
            "reusedBlocks": now.counters.reused_tokens // now.tokens_per_block,
            "missedBlocks": -(-now.counters.missed_tokens // now.tokens_per_block),
            "cacheHitRate": now.counters.hit_rate,
        },
    }
