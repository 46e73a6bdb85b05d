"""`make bench-gpu`: the shape of Llama-3.1-8B with random weights, kernel by kernel and then through the engine."""

import argparse

import torch
from gpu_engine import report_full_load, report_steps
from gpu_kernels import BF16, Races, Sizes, card_limits, report_kernels
from gpu_tiles import write_table

from actors_engine import ConfigError
from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cuda.kernels import CudaKernels

USUAL_PARTS = ["kernels", "engine", "load"]


def run(part: str) -> None:
    ops = load_kernels("cuda", BF16, 1, "cuda")
    assert isinstance(ops, CudaKernels)
    races = Races(ops, Sizes())
    limits = card_limits(ops)
    torch.cuda.empty_cache()
    match part:
        case "tiles":
            write_table(ops.device)
        case "kernels":
            report_kernels(races, limits)
        case "engine":
            report_steps(races, limits)
        case "load":
            report_full_load()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=[*USUAL_PARTS, "tiles"], help="`tiles` runs only if it is named, and writes the card's table."
    )
    only = parser.parse_args().only
    try:
        for part in [only] if only else USUAL_PARTS:
            run(part)
    except ConfigError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
