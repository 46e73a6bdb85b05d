"""`make bench`: the same workloads on this engine and on llama.cpp, in turns, over HTTP."""

import argparse
import contextlib
from functools import partial

import llama_cpp
from llvmlite import binding
from load import WORKLOADS, seconds_for
from servers import engine_command, running


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2 on the hub")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    contestants = {"actors-engine": partial(engine_command, arguments.model)} | {
        f"llama.cpp {kind}": partial(llama_cpp.command, arguments.model, kind) for kind in ("f16", "bf16")
    }

    print(f"{arguments.model} on {binding.get_host_cpu_name()}; seconds, best (worst) of {arguments.rounds}\n")
    print(f"| Workload | {' | '.join(contestants)} | Ratio to the faster |\n|{' --- |' * (len(contestants) + 2)}")
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(running(command)) for command in contestants.values()]
        for name in arguments.workloads:
            rounds = [[seconds_for(WORKLOADS[name], port) for port in ports] for _ in range(arguments.rounds)]
            ours, *peers = times = list(zip(*rounds, strict=True))
            cells = " | ".join(f"{min(own):.1f} ({max(own):.1f})" for own in times)
            print(f"| `{name}` | {cells} | {min(map(min, peers)) / min(ours):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
