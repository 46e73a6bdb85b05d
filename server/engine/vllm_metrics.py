"""The same metrics under vLLM's names, for its dashboards, autoscalers and gateways."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric

OUR_PREFIX = "trtllm_"
PREFIX = "vllm:"
# All others differ only in their prefix.
NAMES = {
    "kv_cache_utilization": ("kv_cache_usage_perc",),
    "preemptions": ("num_preemptions",),
    "time_per_output_token_seconds": ("request_time_per_output_token_seconds",),
    "prompt_tokens": ("prompt_tokens", "prefix_cache_queries"),
    "prompt_cached_tokens": ("prompt_tokens_cached", "prefix_cache_hits"),
}


def renamed(families: Iterable[Metric]) -> Iterator[Metric]:
    for ours in families:
        stem = ours.name.removeprefix(OUR_PREFIX)
        for name in NAMES.get(stem, (stem,)):
            theirs = Metric(PREFIX + name, ours.documentation, ours.type)
            for sample in ours.samples:
                labels = {label: value for label, value in sample.labels.items() if label != "engine_type"}
                suffix = sample.name.removeprefix(ours.name)
                theirs.add_sample(theirs.name + suffix, labels | {"engine": "0"}, sample.value)
            yield theirs
