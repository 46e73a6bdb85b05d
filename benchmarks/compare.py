"""`make bench`: the same workloads on this engine, llama.cpp and OpenVINO, in turns."""

import argparse
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median

import llama_cpp
import openvino_peer
from limits import CpuLimits
from llvmlite import binding
from load import WORKLOADS, Workload, seconds_for
from servers import engine_command, running, seconds_to_start

Engines = dict[str, Callable[[Workload], float]]  # ours is the first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(WORKLOADS)}; by default, those of each part")
    parser.add_argument("--bits", type=int, choices=[16, 4], help="runs only the part with such weights")
    parser.add_argument("--model", help="a SmolLM2 on the hub; by default, 135M for 16 bits and 1.7B for 4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gguf", nargs="*", default=["f16", "bf16"], help="llama.cpp's types of weights in 16 bits")
    arguments = parser.parse_args()
    if arguments.bits != 4:
        model = arguments.model or "HuggingFaceTB/SmolLM2-135M-Instruct"
        workloads = arguments.workloads or ["single", "batch", "long", "prefix"]
        compare_in_16_bits(model, arguments.gguf, workloads, arguments.rounds)
    if arguments.bits != 16:
        model = arguments.model or "HuggingFaceTB/SmolLM2-1.7B-Instruct"
        compare_in_4_bits(model, arguments.workloads or ["chat", "crowd", "document"], arguments.rounds)


def compare_in_16_bits(model: str, gguf_types: list[str], workloads: list[str], rounds: int) -> None:
    commands = {"actors-engine": partial(engine_command, model)}
    commands |= {f"llama.cpp {kind}": partial(llama_cpp.command, model, kind) for kind in gguf_types}
    with _started(commands, model, "fp16") as engines:
        _race(model, engines, CpuLimits(model), workloads, rounds)


def compare_in_4_bits(model: str, workloads: list[str], rounds: int) -> None:
    """llama.cpp and this engine read the same file."""
    file = llama_cpp.gguf_file(model, "Q4_K_M")
    commands = {
        "actors-engine": partial(engine_command, str(file)),
        "llama.cpp": partial(llama_cpp.command, model, "Q4_K_M", slots=8, context=10240),
    }
    with _started(commands, model, "int4") as engines:
        _race(file.name, engines, CpuLimits(model, file.stat().st_size), workloads, rounds)
    starts = {name: median(seconds_to_start(command) for _ in range(rounds)) for name, command in commands.items()}
    print("\nA later start: " + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in starts.items()))


@contextlib.contextmanager
def _started(commands: Mapping[str, Callable[[int], list[str]]], model: str, openvino_format: str) -> Iterator[Engines]:
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        engines: Engines = {name: partial(seconds_for, port=port) for name, port in ports.items()}
        engines["OpenVINO"] = stack.enter_context(openvino_peer.running(model, openvino_format))
        yield engines


def _race(title: str, engines: Engines, limits: CpuLimits, workloads: list[str], rounds: int) -> None:
    print(f"\n{title} on {binding.get_host_cpu_name()}")
    print(f"The median and the range of {rounds} rounds; times are in seconds\n")
    print(f"| Workload | {' | '.join(engines)} | Ratio to the fastest |")
    print("|" + " --- |" * (len(engines) + 2))
    our_timings = {}
    for name in workloads:
        by_round = []
        for _ in range(rounds):
            limits.measure()
            by_round.append([run(WORKLOADS[name]) for run in engines.values()])
        times = list(zip(*by_round, strict=True))
        # Ratios are taken within a round, because the machine's speed drifts between rounds.
        fastest_peer = min(times[1:], key=median)
        ratios = [theirs / ours for ours, theirs in zip(times[0], fastest_peer, strict=True)]
        cells = [*(_spread(column, ".1f") for column in times), _spread(ratios, ".2f")]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
        our_timings[name] = WORKLOADS[name], median(times[0])
    print(f"\n{limits.report(our_timings)}")


def _spread(values: Sequence[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


if __name__ == "__main__":
    main()
