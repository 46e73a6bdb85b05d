"""Turns the timings of requests into throughput and latency figures."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from .client import RequestTiming

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
TITLES = {
    "first_token_ms": "First token (TTFT)",
    "per_token_ms": "Per output token (TPOT)",
    "gap_ms": "Gap between chunks",
    "request_ms": "Whole request",
}


def summarise(timings: list[RequestTiming]) -> dict[str, Any]:
    succeeded = [timing for timing in timings if not timing.error]
    seconds = max(timing.ended for timing in timings) - min(timing.began for timing in timings)
    prompt = sum(timing.prompt_tokens for timing in succeeded)
    output = sum(timing.output_tokens for timing in succeeded)
    samples = {
        "first_token_ms": [timing.arrivals[0] - timing.began for timing in succeeded],
        "per_token_ms": [
            (timing.ended - timing.arrivals[0]) / (timing.output_tokens - 1)
            for timing in succeeded
            if timing.output_tokens > 1
        ],
        "gap_ms": [later - earlier for timing in succeeded for earlier, later in pairwise(timing.arrivals)],
        "request_ms": [timing.ended - timing.began for timing in succeeded],
    }
    return {
        "requests": len(succeeded),
        "failed": len(timings) - len(succeeded),
        "errors": dict(Counter(timing.error for timing in timings if timing.error).most_common(3)),
        "seconds": seconds,
        "prompt_tokens": prompt,
        "output_tokens": output,
        "requests_per_second": len(succeeded) / seconds,
        "output_tokens_per_second": output / seconds,
        "total_tokens_per_second": (prompt + output) / seconds,
    } | {name: _percentiles(1000 * np.array(values)) for name, values in samples.items() if values}


def _percentiles(values: Any) -> dict[str, float]:
    return {"mean": float(values.mean())} | {name: float(np.percentile(values, at)) for name, at in PERCENTILES.items()}


def as_text(summary: dict[str, Any]) -> str:
    lines = [
        "{requests} requests in {seconds:.2f} s, {failed} failed; {prompt_tokens} tokens in, {output_tokens} out",
        "{requests_per_second:.2f} requests/s, {output_tokens_per_second:.1f} output tokens/s, "
        "{total_tokens_per_second:.1f} total tokens/s",
    ]
    lines = [line.format(**summary) for line in lines]
    if summary["requests"]:
        lines += ["", f"{'Milliseconds':24}" + "".join(f"{name:>10}" for name in ("mean", *PERCENTILES))]
    for name, title in TITLES.items():
        if name in summary:
            lines.append(f"{title:24}" + "".join(f"{value:10.1f}" for value in summary[name].values()))
    return "\n".join(lines + [f"{count} failed with: {error}" for error, count in summary["errors"].items()])
