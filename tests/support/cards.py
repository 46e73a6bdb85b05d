"""The CUDA kernels, on the card or under the interpreter, with their launches in view."""

import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cuda.kernels import CudaKernels
from actors_engine.gpu.kernels.cuda.tiles import TileTable


def on_card(dtype=torch.bfloat16, deterministic=True, table=None, **card):
    """Kernels that take the card for another, and the (kernel, grid, constants) of all that they launch.

    Unless they are given a table, they use the untimed tiles.
    """
    gpu = load_kernels("cuda", dtype, 1).device
    launches = []
    gpu.card = gpu.card._replace(**card)
    launch = gpu.launch

    def watched(kernel, grid, *arguments, **constants):
        launches.append((kernel.__name__, grid, constants))
        launch(kernel, grid, *arguments, **constants)

    gpu.launch = watched
    return CudaKernels(dtype, gpu, deterministic, table or TileTable()), launches


def names(launches):
    return [name for name, *_ in launches]
