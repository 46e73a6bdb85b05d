"""Digests of the CPU kernels' results, on inputs that are the same on every machine.

`python -m support.cpu_digests` prints them. It needs neither pytest nor transformers, so it suits an emulator.
"""

import hashlib
from functools import cache, partial

import numpy as np
import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.interface import LayerCache, Routes, Rows, SampleRows
from actors_engine.gpu.kernels.options import Activation, AttentionOptions, Experts, PlainActivation, Scoring
from actors_engine.gpu.kernels.recurrences import Convolution, Scan, UpdateRule
from actors_engine.gpu.kernels.states import StateRuns, StateUnits
from actors_engine.gpu.layers.full_attention import encoder_tiles
from actors_engine.gpu.layers.rope import Llama3Rope, PlainRope, YarnRope, rotation_table
from actors_engine.gpu.memory import lazy_zeros
from actors_engine.gpu.step.sampler import Sampler, ScoreBuffer
from actors_engine.gpu.weights.quantised import INT4, INT8, unpack
from actors_engine.gpu.weights.rounding import quantise
from actors_engine.protocol.pooling import PoolingMode
from actors_engine.protocol.sampling import Sampling

from .schemes import SCHEMES, made_up

LENGTH = 300  # positions: more than a span of attention
BLOCK = 32


@cache
def kernels():
    return load_kernels("cpu", torch.bfloat16, 1, bf16_dot_products=False)


def uniform(chance, *shape):
    """torch's own random floats depend on the CPU."""
    return torch.from_numpy(chance.random(shape, np.float32)) * 4 - 2


def matmul(name, chance):
    ops = kernels()
    weight = made_up(SCHEMES[name], 70, 288, chance) if name in SCHEMES else (uniform(chance, 70, 288) / 16).bfloat16()
    matrix = ops.pack_gated(weight, uniform(chance, 70))
    for rows in (1, 7):
        ops.gated_linear(uniform(chance, rows, 288), matrix, Activation.SILU, out := torch.empty(rows, 35))
        yield out


def norm(chance):
    kernels().rms_norm(uniform(chance, 9, 600), uniform(chance, 200), 1e-5, out := torch.empty(9, 600))
    yield out


def sequence(*page):
    positions = torch.arange(LENGTH).int()
    tiles = torch.tensor([(first, min(16, LENGTH - first)) for first in range(0, LENGTH, 16)]).int()
    blocks = -(-LENGTH // BLOCK)
    cache = LayerCache(lazy_zeros([blocks, *page], torch.bfloat16), torch.arange(blocks).int()[None], BLOCK, 270)
    return Rows(positions * 0, positions, tiles), cache


def attention(chance):
    rows, cache = sequence(1, 2, BLOCK * 40)
    qkv = uniform(chance, LENGTH, 4 * 40)
    kernels().rotate_and_store(qkv, uniform(chance, LENGTH, 40), rows, cache)
    kernels().attention(qkv[:, :80], AttentionOptions(0.1), rows, cache, out := torch.empty(LENGTH, 80))
    yield out


def latent_attention(chance):
    rows, cache = sequence(BLOCK, 48)
    rotary = uniform(chance, LENGTH, 3 * 8)
    kernels().rotate_and_store_latent(rotary, uniform(chance, LENGTH, 48), uniform(chance, LENGTH, 8), rows, cache)
    kernels().latent_attention(uniform(chance, LENGTH, 120), rotary, 0.1, rows, cache, out := torch.empty(LENGTH, 120))
    yield out


def routing(chance):
    for scoring in Scoring:
        experts, places, sources = torch.zeros(3, 20, 4).int()
        routes = Routes(experts, torch.empty(20, 4), places, sources.view(-1), torch.zeros(37, 3).int())
        router = Experts(count=37, chosen=4, size=1, scoring=scoring, normalised=False)
        kernels().route(uniform(chance, 20, 37), uniform(chance, 37), router, routes)
        yield routes.weights


def sampling(chance):
    logits = uniform(chance, 20, 1003) * 2
    sampler = Sampler(kernels(), 1, 30)
    sampler.add_sequence(0, [5, 6], 1, Sampling(seed=1, temperature=0.8, top_p=0.9, min_p=0.01))
    none, tokens = torch.zeros(2, 20).int()
    kernels().sample(logits, SampleRows(none, torch.arange(2, 22).int(), none, none, none), sampler.state, tokens)
    scores = ScoreBuffer(kernels().device, 20).tensors
    kernels().logprobs(logits, tokens, none + 3, scores)
    yield from (tokens, scores.logprob, scores.top_logprobs)


def rope(_):
    stretched = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192.0}
    llama3 = Llama3Rope(**stretched, low_freq_factor=1.0, high_freq_factor=4.0)
    for each in (PlainRope(rope_theta=1e6), llama3, YarnRope(**stretched)):
        yield rotation_table(each, 128, 2048)


def recurrence(chance):
    runs = StateRuns(torch.tensor([[0, 40, -1]]).int(), torch.full([40], -1).int())
    units = StateUnits(torch.empty(1, 0), torch.zeros(1, 1).int(), torch.zeros(2, 2).int())  # nothing is stored
    qkv = torch.empty(40, 2 * 21 + 2 * 37)
    convolution = Convolution(uniform(chance, 4, qkv.shape[1]) / 8, uniform(chance, qkv.shape[1]) / 8, silu=True)
    kernels().convolve(uniform(chance, *qkv.shape), convolution, runs, units, qkv)
    for rule in UpdateRule:
        scan = Scan(rule, 1, 21, 37, uniform(chance, 2).abs(), uniform(chance, 2), uniform(chance, 2))
        kernels().scan(qkv, uniform(chance, 40, 4) * 4, scan, runs, units, out := torch.empty(40, 2 * 37))
        yield out


def rounding(chance):
    for scheme in (INT8, INT4):
        yield unpack(quantise(uniform(chance, 20, 600), scheme))


def encoder(chance):
    ops = kernels()
    attended, normed, activated = (torch.zeros(LENGTH, 80) for _ in range(3))
    ops.full_attention(uniform(chance, LENGTH, 240), 2, 0.2, torch.tensor(encoder_tiles([LENGTH])).int(), attended)
    ops.layer_norm(attended, *uniform(chance, 2, 80), 1e-5, normed)
    ops.activate(normed, PlainActivation.GELU, activated)
    pooled = torch.zeros(1, 80)
    ops.pool(activated, PoolingMode.MEAN, torch.tensor([[0, LENGTH, 0, 0]]).int(), torch.zeros(1, 80), pooled)
    return attended, normed, activated, pooled


# Between them these schemes have every kind of code, scale and offset.
MATMULS = "bfloat16", "block", "Q4_K", "Q5_0", "Q6_K", "IQ4_XS", "MXFP4", "nvfp4", "awq", "int8"
CASES = {name: partial(matmul, name) for name in MATMULS} | {
    case.__name__: case
    for case in (norm, attention, latent_attention, routing, sampling, rope, rounding, encoder, recurrence)
}


def digest(name):
    results = list(CASES[name](np.random.default_rng(0)))
    assert all(result.isfinite().all() and result.any() for result in results)
    return hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest()[:12]


if __name__ == "__main__":
    for name in CASES:
        print(f'    "{name}": "{digest(name)}",', flush=True)
