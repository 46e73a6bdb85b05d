"""`make bench`: the same workloads on this engine, llama.cpp and OpenVINO, in turns."""

import argparse
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import llama_cpp
import openvino_peer
from limits import CpuLimits
from llvmlite import binding
from load import WORKLOADS, Workload, seconds_for
from servers import engine_command, running


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 on the hub")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gguf", nargs="*", default=["f16", "bf16"], help="llama.cpp's types of weights")
    arguments = parser.parse_args()
    commands = {"actors-engine": partial(engine_command, arguments.model)} | {
        f"llama.cpp {kind}": partial(llama_cpp.command, arguments.model, kind) for kind in arguments.gguf
    }
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        engines: dict[str, Callable[[Workload], float]] = {
            name: partial(seconds_for, port=port) for name, port in ports.items()
        }
        engines["OpenVINO"] = stack.enter_context(openvino_peer.running(arguments.model))
        limits = CpuLimits(arguments.model)
        print(f"{arguments.model} on {binding.get_host_cpu_name()}, {limits}")
        print(f"The median and the range of {arguments.rounds} rounds; times are in seconds\n")
        print(f"| Workload | {' | '.join(engines)} | Ratio to the fastest | Share of the limit |")
        print("|" + " --- |" * (len(engines) + 3))
        for name in arguments.workloads:
            rounds = [[run(WORKLOADS[name]) for run in engines.values()] for _ in range(arguments.rounds)]
            times = list(zip(*rounds, strict=True))
            # Ratios are taken within a round, because the machine's speed drifts between rounds.
            fastest_peer = min(times[1:], key=median)
            ratios = [theirs / ours for ours, theirs in zip(times[0], fastest_peer, strict=True)]
            share = limits.seconds_for(WORKLOADS[name]) / median(times[0])
            cells = [*(_spread(column, ".1f") for column in times), _spread(ratios, ".2f"), f"{share:.0%}"]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def _spread(values: Sequence[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


if __name__ == "__main__":
    main()
