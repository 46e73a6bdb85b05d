"""What `--quantization int8` gains and costs, beside llama.cpp's q8_0. The servers take turns, over HTTP."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial

import llama_cpp
from llvmlite import binding
from load import WORKLOADS, seconds_for
from perplexity import perplexity
from servers import engine_command, running

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", default=["single", "batch"], help=", ".join(WORKLOADS))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a SmolLM2 on the hub")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--only", choices=["speed", "perplexity"])
arguments = parser.parse_args()
model = arguments.model
servers: dict[str, Callable[[int], list[str]]] = {
    "bfloat16": partial(engine_command, model),
    "int8": lambda port: engine_command(model, port, "--quantization", "int8"),
    **{f"llama.cpp {kind}": partial(llama_cpp.command, model, kind) for kind in ("f16", "q8_0")},
}

if arguments.only != "perplexity":
    print(f"{model} on {binding.get_host_cpu_name()}; output tokens/s, best (worst) of {arguments.rounds}\n")
    print(f"| Workload | {' | '.join(servers)} | int8 to bfloat16 | int8 to q8_0 |\n|{' --- |' * 7}")
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(running(command)) for command in servers.values()]
        for name, work in ((name, WORKLOADS[name]) for name in arguments.workloads):
            tokens = work.requests * work.output
            rounds = [[tokens / seconds_for(work, port) for port in ports] for _ in range(arguments.rounds)]
            rates = list(zip(*rounds, strict=True))
            bfloat16, int8, _, q8_0 = map(max, rates)
            cells = " | ".join(f"{max(column):.1f} ({min(column):.1f})" for column in rates)
            print(f"| `{name}` | {cells} | {int8 / bfloat16:.2f}x | {int8 / q8_0:.2f}x |", flush=True)
if arguments.only != "speed":
    before = perplexity(model)
    after = perplexity(model, quantization="int8")
    print(f"\nPerplexity: {before:.3f} in bfloat16, {after:.3f} in int8 ({after / before - 1:+.2%})")
