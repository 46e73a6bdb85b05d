"""The command's flags."""

import json
import math
import random

import click

from ..options import SWITCH, Command

COUNT = click.IntRange(1, 10**6)


@click.command(cls=Command)
@click.argument("url")
@click.option("--model", help="Default: the first that the server lists.")
@click.option("--api_key", envvar="ACTORS_ENGINE_API_KEY", help="Default: ACTORS_ENGINE_API_KEY.")
@click.option("--chat", is_flag=True, help="Use chat completions, not plain ones.")
@click.option("--num_prompts", type=COUNT, default=100, show_default=True, metavar="N")
@click.option(
    "--request_rate", type=click.FloatRange(0, min_open=True), metavar="X", help="A second. Default: at once."
)
@click.option("--max_concurrency", type=COUNT, metavar="N", help="Streams that are open at one time.")
@click.option("--dataset", metavar="FILE", help="Chats in ShareGPT's format. Default: random words.")
@click.option("--input_len", type=COUNT, metavar="N", help="Words of each made-up prompt. Default: 128.")
@click.option("--prefix_len", type=COUNT, metavar="N", help="More words before those, the same in all.")
@click.option("--token_ids", is_flag=True, help="Send ids from 1,000 to 29,999 for words, so that lengths are exact.")
@click.option("--output_len", type=COUNT, metavar="N", help="Default: 128, or as long as the data set's answers.")
@click.option("--ignore_eos", type=bool, default=True, metavar=SWITCH, help="Some servers refuse it. Default: true.")
@click.option("--seed", type=int, metavar="N", help="Default: new prompts each time, which no cache holds.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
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
    """Measure any OpenAI-compatible server at URL: throughput, and the time to the first and to each later token."""
    if dataset and (input_len or prefix_len or token_ids):
        raise click.UsageError("--input_len, --prefix_len and --token_ids shape made-up prompts, not a --dataset")
    if chat and token_ids:
        raise click.UsageError("--chat cannot take --token_ids")
    if request_rate and math.isnan(request_rate):
        raise click.UsageError("--request_rate is not a number")

    from .client import Client
    from .report import as_text, summarise
    from .workloads import sharegpt, synthetic

    client = Client(url, api_key, chat, ignore_eos)
    rng = random.Random(seed)
    if dataset:
        orders = sharegpt(dataset, num_prompts, output_len, rng)
    else:
        orders = synthetic(num_prompts, prefix_len or 0, input_len or 128, output_len or 128, token_ids, rng)
    summary = summarise(
        client.run(model or client.first_model(), orders, request_rate or math.inf, max_concurrency, rng)
    )
    print(json.dumps(summary, indent=2) if as_json else as_text(summary))
    return int(summary["failed"] > 0)
