"""From timings to figures."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from .client import Timing

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
TITLES = {
    "first_token_ms": "First token",
    "per_token_ms": "Each later token",
    "gap_ms": "Gap between chunks",
    "request_ms": "Whole request",
}


def summarise(timings: list[Timing]) -> dict[str, Any]:
    good = [timing for timing in timings if not timing.error]
    seconds = max(timing.ended for timing in timings) - min(timing.began for timing in timings)
    prompt = sum(own.prompt_tokens for own in good)
    output = sum(own.output_tokens for own in good)
    samples = {
        "first_token_ms": [own.arrivals[0] - own.began for own in good],
        "per_token_ms": [
            (own.ended - own.arrivals[0]) / (own.output_tokens - 1) for own in good if own.output_tokens > 1
        ],
        "gap_ms": [later - earlier for own in good for earlier, later in pairwise(own.arrivals)],
        "request_ms": [own.ended - own.began for own in good],
    }
    return {
        "requests": len(good),
        "failed": len(timings) - len(good),
        "errors": dict(Counter(timing.error for timing in timings if timing.error).most_common(3)),
        "seconds": seconds,
        "prompt_tokens": prompt,
        "output_tokens": output,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output / seconds,
        "total_tokens_per_second": (prompt + output) / seconds,
    } | {name: _spread(1000 * np.array(values)) for name, values in samples.items() if values}


def _spread(values: Any) -> dict[str, float]:
    return {"mean": float(values.mean())} | {name: float(np.percentile(values, at)) for name, at in PERCENTILES.items()}


def as_text(summary: dict[str, Any]) -> str:
    lines = [
        "{requests} requests in {seconds:.2f} s, {failed} failed; {prompt_tokens} tokens in, {output_tokens} out",
        "{requests_per_second:.2f} requests/s, {output_tokens_per_second:.1f} output tokens/s, "
        "{total_tokens_per_second:.1f} in all",
    ]
    lines = [line.format(**summary) for line in lines]
    if summary["requests"]:
        lines += ["", f"{'Milliseconds':20}" + "".join(f"{name:>10}" for name in ("mean", *PERCENTILES))]
    for name, title in TITLES.items():
        if name in summary:
            lines.append(f"{title:20}" + "".join(f"{value:10.1f}" for value in summary[name].values()))
    return "\n".join(lines + [f"{count} failed with: {error}" for error, count in summary["errors"].items()])
