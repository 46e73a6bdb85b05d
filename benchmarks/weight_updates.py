"""Measures an update of the weights against a start on the same files, and how much memory a sleep gives back."""

import argparse
import json
import statistics
import time
import urllib.request
from functools import partial

import psutil
from huggingface_hub import snapshot_download
from servers import engine_command, running, seconds_to_start

FILES = ["*.safetensors", "*.json"]
ONE_TOKEN = {"prompt": "The capital of France is", "max_tokens": 1}


def seconds_to_post(port: int, path: str, **body: object) -> float:
    began = time.perf_counter()
    urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode()).close()
    return time.perf_counter() - began


def runner_megabytes() -> float:
    return max(child.memory_info().rss for child in psutil.Process().children(recursive=True)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    folder = snapshot_download(arguments.model, allow_patterns=FILES, ignore_patterns="*/*")

    def command(port: int) -> list[str]:
        return engine_command(folder, port, "--enable_weight_updates", *flags)

    def median(name: str, times: list[float]) -> float:
        print(f"{name}: {', '.join(f'{seconds:.2f}' for seconds in times)} s", flush=True)
        return statistics.median(times)

    rounds = range(arguments.rounds)
    with running(command) as port:  # first, so that the starts below find the kernels compiled
        post = partial(seconds_to_post, port)
        update = median("Update", [post("/update_weights_from_disk", model_path=folder) for _ in rounds])
        print(f"First token after an update: {post('/v1/completions', **ONE_TOKEN):.2f} s")
        awake = runner_megabytes()
        print(f"Sleep: {post('/sleep'):.2f} s, and the runner goes from {awake:.0f} to {runner_megabytes():.0f} MB")
        print(f"Wake: {post('/wake_up'):.2f} s")
    start = median("Start", [seconds_to_start(command) for _ in rounds])
    print(f"An update takes {update / start:.0%} of a start")


if __name__ == "__main__":
    main()
