"""Checkpoints that have been trained a little, and engines that take them."""

import torch

from actors_engine import SamplingParams

from . import tiny
from .local import PLAINEST, complete, local_runtime, random_prompt
from .quantised import rewritten, tensors_of

SAMPLED = SamplingParams(max_tokens=8, temperature=1.0, seed=1, ignore_eos=True, logprobs=1)
JOBS = [(random_prompt(40, vocab=200), SAMPLED), (random_prompt(7, vocab=200), SAMPLED)]


def trained(original, seed=1):
    """Every tensor of 16 or 32 bits has moved. In a quantised checkpoint those are the scales and the norms."""
    generator = torch.Generator().manual_seed(tiny.SEED + seed)

    def moved(tensor):
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            return tensor
        return (tensor * (0.9 + 0.2 * torch.rand(tensor.shape, generator=generator))).to(tensor.dtype)

    return {name: moved(tensor) for name, tensor in sorted(tensors_of(original).items())}


def trained_copy(original, folder, seed=1):
    return rewritten(original, folder, trained(original, seed))


def updatable(model, **options):
    """Its runner is a thread that runs the real runner's loop."""
    return local_runtime(model, killable=True, **{"enable_weight_updates": True, "num_threads": 1} | options)


async def update(runtime, weights=None, draft_weights=None, version=None, mode="wait"):
    return await runtime.control.update(runtime.control.prepare_update(weights, draft_weights, version, mode))


async def replies(runtime, jobs=JOBS):
    return [result.outputs[0] for result in await complete(runtime, jobs)]


async def of_a_new_engine(model, jobs=JOBS, **options):
    runtime = local_runtime(model, PLAINEST, **options)
    async with runtime.open():
        return await replies(runtime, jobs)
