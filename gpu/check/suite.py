"""Which checks a set of shapes calls for, and what they find."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from ...protocol.config.engine import EngineConfig
from ...protocol.errors import first_line
from ..kernels.interface import Kernels
from ..kernels.reference import ReferenceKernels
from .adapters import low_rank_case
from .attention import check_attention
from .comparison import WORST_TO_RMS, Comparison
from .dense import linear_case, norm_case, per_head_case, soft_cap_case
from .effort import Effort
from .encoders import check_pooling, encoder_checks
from .experts import experts_case
from .recurrent import check_recurrence
from .rowwise import RowwiseCase, check_rows
from .sampling import logprobs_case, sample_case
from .shapes import LatentHeads, Shapes, describe_heads, describe_projection, describe_weights, kv_cache_dtype

NORMED_HEADS = 4
Check = Callable[[], Comparison]


class Finding(NamedTuple):
    name: str  # it begins with the kernel's
    comparison: Comparison | None  # None if the kernel failed to run
    wrong: str | None  # what is wrong with its results
    broken: str | None  # when it gave other bits

    @property
    def failed(self) -> bool:
        return bool(self.wrong or self.broken)


def promises_same_bits(config: EngineConfig) -> bool:
    return config.deterministic and config.kernels != "reference"


def list_checks(ops: Kernels, shapes: Shapes, effort: Effort) -> dict[str, Check]:
    """By name. A check allocates nothing until it is called, and keeps nothing afterwards."""
    reference = ReferenceKernels(ops.dtype, torch.get_num_threads())

    def check_case(make: Callable[..., RowwiseCase]) -> Comparison:
        return check_rows(ops, make(ops, reference), effort)

    checks: dict[str, Check] = {name: partial(check_case, make) for name, make in _rowwise_cases(shapes)}
    for heads, fp8, windowed in product(shapes.attention, shapes.fp8_kv_cache, shapes.windowed):
        name = describe_heads(heads) + ", fp8 KV cache" * fp8 + ", window" * windowed
        dtype = kv_cache_dtype(ops.dtype, fp8)
        checks[name] = partial(check_attention, ops, reference, heads, dtype, shapes.tokens_per_block, windowed, effort)
    for recurrence in shapes.recurrences:
        checks[str(recurrence)] = partial(check_recurrence, ops, reference, recurrence)
    if shapes.pooling:
        checks[f"pool, {shapes.pooling}"] = partial(check_pooling, ops, reference, shapes.pooling, shapes.hidden_size)
    if shapes.encoder:
        checks |= encoder_checks(ops, reference, shapes.encoder)
    return checks


def _rowwise_cases(shapes: Shapes) -> Iterator[tuple[str, Callable[..., RowwiseCase]]]:
    for projection in shapes.projections:
        yield describe_projection(projection), partial(linear_case, projection=projection)
    for heads in shapes.attention:
        if isinstance(heads, LatentHeads):
            yield f"linear_per_head, {heads.kv_rank} to {heads.value_dim}", partial(per_head_case, heads=heads)
    if shapes.experts:
        for scheme in shapes.expert_schemes:
            name = f"experts, {shapes.experts.chosen} of {shapes.experts.count}, {describe_weights(scheme)}"
            yield name, partial(experts_case, shapes=shapes, scheme=scheme)
    if rank := shapes.adapter_rank:
        yield f"add_low_rank, rank {rank}", partial(low_rank_case, size=shapes.hidden_size, max_rank=rank)
    yield f"rms_norm, rows of {shapes.hidden_size}", partial(norm_case, size=shapes.hidden_size, heads=1)
    if head_dim := shapes.normed_head_dim:
        yield f"rms_norm, heads of {head_dim}", partial(norm_case, size=head_dim, heads=NORMED_HEADS)
    if cap := shapes.logit_soft_cap:
        yield f"soft_cap, {shapes.vocab_size} logits", partial(soft_cap_case, width=shapes.vocab_size, cap=cap)
    yield f"sample, {shapes.vocab_size} tokens", partial(sample_case, vocab_size=shapes.vocab_size)
    yield "logprobs, values", partial(logprobs_case, vocab_size=shapes.vocab_size, ranks=False)
    yield "logprobs, ranks and best tokens", partial(logprobs_case, vocab_size=shapes.vocab_size, ranks=True)


def run_check(name: str, check: Check, promised: bool) -> Finding:
    """Running out of memory says nothing of a kernel, so that is left to the caller."""
    try:
        comparison = check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel that does not compile or launch belongs in the report, with all the others
        return Finding(name, None, f"it raised {type(error).__name__}: {first_line(error)}", None)
    wrong = None if comparison.agrees else _describe_error(comparison)
    broken = ", ".join(comparison.other_bits) if promised and comparison.other_bits else None
    return Finding(name, comparison, wrong, broken)


def _describe_error(comparison: Comparison) -> str:
    if not comparison.tolerance:
        return "it differs from the reference, which it must equal"
    return (
        f"its relative error is {comparison.rms_error:.2g}, and {comparison.worst_error:.2g} at worst, "
        f"where {comparison.tolerance:.2g} and {WORST_TO_RMS * comparison.tolerance:.2g} are allowed"
    )
