"""The CPU's matmuls on a model's bfloat16 matrices: twelve-bit storage against sixteen, and against the float32 limit.

A pass goes through every layer's matrices, so that they come from memory, as they do in a step.
"""

import argparse
from collections.abc import Callable
from statistics import median, quantiles
from unittest import mock

import torch
from huggingface_hub import hf_hub_download
from limits import MultiplyLoop
from safetensors.torch import load_file
from steps import in_turns

from actors_engine.gpu.kernels.cpu import lossless
from actors_engine.gpu.kernels.cpu.kernels import CpuKernels
from actors_engine.gpu.kernels.interface import Matrix
from actors_engine.protocol.host_limits import usable_cores

ROWS = 1, 4, 8, 16, 512
SECONDS = 20.0  # for each number of rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a single file")
    tensors = load_file(hf_hub_download(parser.parse_args().model, "model.safetensors"))
    weights = [tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")]
    ops = CpuKernels(torch.bfloat16, usable_cores())
    in_twelve = [ops.pack(weight) for weight in weights]
    with mock.patch.object(lossless, "compress", return_value=None):
        in_sixteen = [ops.pack(weight) for weight in weights]
    print(f"Twelve-bit storage has {bytes_of(in_twelve) / bytes_of(in_sixteen):.0%} of the bytes\n")

    depths = [weight.shape[1] for weight in weights]
    flops_per_row = 2 * sum(weight.numel() for weight in weights)
    loop = MultiplyLoop()
    print("| Rows | Speed, against 16-bit storage (quartiles) | The best pass's share of the float32 limit |")
    print("| --- | --- | --- |")
    for rows in ROWS:
        limit = loop.flops()
        rounds = in_turns([one_pass(ops, matrices, depths, rows) for matrices in (in_twelve, in_sixteen)], SECONDS)
        limit = max(limit, loop.flops())
        ratios = [sixteen / twelve for twelve, sixteen in rounds]
        low, _, high = quantiles(ratios)
        share = rows * flops_per_row / min(twelve for twelve, _ in rounds) / limit
        print(
            f"| {rows} | {median(ratios):.2f}x ({low:.2f} to {high:.2f}) | {share:.0%} of {limit / 1e9:.0f} GFLOP/s |",
            flush=True,
        )


def bytes_of(matrices: list[Matrix]) -> int:
    return sum(matrix.weight.nbytes for matrix in matrices)


def one_pass(ops: CpuKernels, matrices: list[Matrix], depths: list[int], rows: int) -> Callable[[], None]:
    inputs = {depth: torch.randn(rows, depth).to(ops.operand_dtype) for depth in depths}
    outputs = {matrix.outputs: torch.zeros(rows, matrix.outputs) for matrix in matrices}

    def multiply() -> None:
        for matrix, depth in zip(matrices, depths, strict=True):
            ops.linear(inputs[depth], matrix, outputs[matrix.outputs])

    return ops.record(multiply)


if __name__ == "__main__":
    main()
