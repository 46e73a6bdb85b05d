"""The `bench` command and its flags."""

import json
import math
import random

import click

from ..options import SWITCH, Command

COUNT = click.IntRange(1, 10**6)


@click.command(cls=Command)
@click.argument("url")
@click.option("--model", help="The model name to send in requests. Default: the first one that the server lists.")
@click.option(
    "--api_key",
    envvar="ACTORS_ENGINE_API_KEY",
    help="The server's API key. Default: the value of ACTORS_ENGINE_API_KEY.",
)
@click.option("--chat", is_flag=True, help="Sends requests to /v1/chat/completions, and not to /v1/completions.")
@click.option(
    "--num_prompts", type=COUNT, default=100, metavar="N", help="The number of requests to send. Default: 100."
)
@click.option(
    "--request_rate",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="Requests per second, arriving as a Poisson process. Default: all requests are sent at once.",
)
@click.option(
    "--max_concurrency",
    type=COUNT,
    metavar="N",
    help="The maximum number of requests that are open at once. Default: no limit.",
)
@click.option(
    "--dataset",
    metavar="FILE",
    help="A file of chats in ShareGPT's format to take prompts from. Default: prompts of random words.",
)
@click.option("--input_len", type=COUNT, metavar="N", help="The number of words in each random prompt. Default: 128.")
@click.option(
    "--prefix_len",
    type=COUNT,
    metavar="N",
    help="The number of words in a prefix that is put before every random prompt, to measure prefix caching. "
    "Default: none.",
)
@click.option(
    "--token_ids",
    is_flag=True,
    help="Sends random token ids from 1,000 to 29,999 in place of words, so that prompt lengths are exact.",
)
@click.option(
    "--output_len",
    type=COUNT,
    metavar="N",
    help="The number of tokens to generate for each request. Default: 128, or with --dataset the length of each "
    "chat's answer.",
)
@click.option(
    "--ignore_eos",
    type=bool,
    default=True,
    metavar=SWITCH,
    help="Asks the server to keep generating after an end-of-sequence token. Set it to false for servers that "
    "refuse this field. Default: true.",
)
@click.option(
    "--seed",
    type=int,
    metavar="N",
    help="The random seed for prompts and arrival times. Default: a new one for each run, so that no prompt is "
    "already cached.",
)
@click.option("--json", "as_json", is_flag=True, help="Prints the results as JSON.")
def bench(
    url: str,
    model: str | None,
    api_key: str | None,
    chat: bool,
    num_prompts: int,
    request_rate: float | None,
    max_concurrency: int | None,
    dataset: str | None,
    input_len: int | None,
    prefix_len: int | None,
    token_ids: bool,
    output_len: int | None,
    ignore_eos: bool,
    seed: int | None,
    as_json: bool,
) -> int:
    """Measure a server's throughput and latency.

    \b
    Example:
      actors-engine bench localhost:8000 --num_prompts 32 --max_concurrency 16

    It sends streamed, greedy requests to any OpenAI-compatible server at URL. It reports throughput, and percentiles of
    the time to first token (TTFT), the time per output token (TPOT), the gap between chunks and the latency of a whole
    request.
    """
    if dataset and (input_len or prefix_len or token_ids):
        raise click.UsageError(
            "--input_len, --prefix_len and --token_ids apply only to random prompts, not to --dataset"
        )
    if chat and token_ids:
        raise click.UsageError("--chat cannot be combined with --token_ids")
    if request_rate and math.isnan(request_rate):
        raise click.UsageError("--request_rate is not a number")

    from .client import Client
    from .report import as_text, summarise
    from .workloads import sharegpt, synthetic

    client = Client(url, api_key, chat, ignore_eos)
    rng = random.Random(seed)
    if dataset:
        requests = sharegpt(dataset, num_prompts, output_len, rng)
    else:
        requests = synthetic(num_prompts, prefix_len or 0, input_len or 128, output_len or 128, token_ids, rng)
    timings = client.run(model or client.first_model(), requests, request_rate or math.inf, max_concurrency, rng)
    summary = summarise(timings)
    print(json.dumps(summary, indent=2) if as_json else as_text(summary))
    return int(summary["failed"] > 0)
