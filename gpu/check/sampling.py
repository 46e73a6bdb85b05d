"""The cases of the sampler and of logprobs."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...protocol.sampling import DEFAULT_MAX_LOGPROBS, Sampling
from ..kernels.interface import Kernels, SampleRows
from ..step.sampler import Sampler, ScoreBuffer
from .comparison import FLOAT32_TOLERANCE
from .inputs import Inputs, to_device, unwritten
from .rowwise import DISTINCT_ROWS, RowwiseCase

PROMPT_LENGTH = 4
POSITION = 8
MAX_SEQ_LEN = 16


def _settings(best: list[int]) -> list[Sampling]:
    """A row for each. Penalties, bias and bans meet the `best` tokens, so that each of them decides the choice."""
    return [
        Sampling(),  # the row that is guided
        Sampling(),
        Sampling(seed=1, temperature=1.0),
        Sampling(seed=2, temperature=3.0),
        Sampling(seed=3, temperature=3.0, top_k=5),
        Sampling(seed=4, temperature=3.0, top_p=0.1),
        Sampling(seed=5, temperature=3.0, min_p=0.5),
        Sampling(seed=6, temperature=0.7, top_k=40, top_p=0.9),
        Sampling(repetition_penalty=5.0),
        Sampling(presence_penalty=2.0),
        Sampling(frequency_penalty=2.0),
        Sampling(logit_bias=((best[-1], 20.0),)),
        Sampling(stop_tokens=tuple(best[:3]), min_tokens=POSITION),
        Sampling(bad_words=((best[1], best[0], best[0]), (best[0], best[1]), (best[2], best[2]))),
    ]


def sample_case(ops: Kernels, reference: Kernels, vocab_size: int) -> RowwiseCase:
    inputs = Inputs(ops.dtype)
    shared = inputs.normal(vocab_size)
    best = shared.topk(POSITION).indices.tolist()
    settings = _settings(best)
    logits = shared + inputs.normal(len(settings), vocab_size) / 100
    history = tuple(reversed(best))  # the very best were generated, and the next best are the prompt
    guided = torch.arange(len(settings)) == 0
    masks = (inputs.integers(2**32, len(settings), -(-vocab_size // 32)) - 2**31).int()
    masks[:, best[0] // 32] = 0

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        sampler = Sampler(kernels, len(settings), MAX_SEQ_LEN)
        for slot, sampling in enumerate(settings):
            sampler.add_sequence(slot, history, PROMPT_LENGTH, sampling)
        device_logits = device.put(logits)
        device_guided = device.put(guided)
        device_masks = device.put(masks)

        def run(rows: Tensor) -> Tensor:
            samples = SampleRows(
                slots=to_device(device, rows, torch.int32),
                positions=device.zeros([len(rows)], torch.int32).fill_(POSITION),
                guided=to_device(device, device_guided[rows], torch.int32),
                masks=to_device(device, device_masks[rows]),
                relaxed=device.zeros([len(rows)], torch.int32),
            )
            tokens = unwritten(device, [len(rows)], torch.int32)
            kernels.sample(to_device(device, device_logits[rows]), samples, sampler.state, tokens)
            return tokens[:, None]

        return run

    expected = prepare(reference)(torch.arange(len(settings)))
    return RowwiseCase(prepare(ops), expected, 0.0, vocab_size)


def logprobs_case(ops: Kernels, reference: Kernels, vocab_size: int, ranks: bool) -> RowwiseCase:
    """Either the logprobs, which are rounded, or the ranks and the best tokens, which are exact."""
    inputs = Inputs(ops.dtype)
    logits = inputs.normal(DISTINCT_ROWS, vocab_size) * 3
    tokens = inputs.integers(vocab_size, DISTINCT_ROWS)
    top = min(DEFAULT_MAX_LOGPROBS, vocab_size)

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        device_logits = device.put(logits)
        device_tokens = device.put(tokens)

        def run(rows: Tensor) -> Tensor:
            scores = ScoreBuffer(device, len(rows)).tensors
            scored = to_device(device, device_tokens[rows], torch.int32)
            tops = device.zeros([len(rows)], torch.int32).fill_(top)
            kernels.logprobs(to_device(device, device_logits[rows]), scored, tops, scores)
            if ranks:
                return torch.cat([scores.rank[:, None], scores.top_tokens[:, :top]], dim=1)
            return torch.cat([scores.logprob[:, None], scores.top_logprobs[:, :top]], dim=1)

        return run

    expected = prepare(reference)(torch.arange(DISTINCT_ROWS))
    return RowwiseCase(prepare(ops), expected, 0.0 if ranks else FLOAT32_TOLERANCE, vocab_size)
