"""The matmuls on packed weights: against the unpacked weights, and each row against itself alone."""

import pytest
import torch

from actors_engine.gpu.kernels.options import Activation
from actors_engine.gpu.weights.quantised import FP8, FP8_BY_BLOCK, FP8_BY_ROW, INT8, NVFP4, Quantised, Scheme, unpack
from support.kernels import TESTED, assert_close, both, integers, made_up

NAMED = {"int8": INT8, "nvfp4": NVFP4, "block": FP8_BY_BLOCK, "row": FP8_BY_ROW, "cut": Scheme(FP8, 32)}
SCHEMES = pytest.mark.parametrize("scheme", NAMED.values(), ids=NAMED)


def operand(ops, rows, inputs):
    """Exact in fp8 too, once each row's runs of 128 are scaled to its limit."""
    x = (torch.randn(rows, inputs) * 100).clamp(-448, 448).to(FP8).float()
    x[:, ::128] = 448
    return (x * 2.0 ** torch.randint(-9, -6, (rows, -(-inputs // 128))).repeat_interleave(128, 1)[:, :inputs]).to(
        ops.operand_dtype
    )


def tolerance(scheme):
    """A card's fp8 tensor cores add with some 14 bits."""
    return 2e-3 if TESTED == "cuda" and scheme.codes == FP8 and torch.cuda.is_available() else 2e-5


@SCHEMES
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 2), (3, 70, 256), (37, 33, 300)])
def test_matmul(scheme, rows, outputs, inputs):
    torch.manual_seed(0)
    ours, reference = both(torch.bfloat16)
    weight, bias, x = made_up(scheme, outputs, inputs), torch.randn(outputs), operand(ours, rows, inputs)

    def run(ops, x):
        ops.linear(x, ops.pack(weight, bias), out := torch.ones(len(x), outputs), add=True)
        return out

    together = run(ours, x)
    assert ours.pack(weight).weight.element_size() == 1
    assert_close(together, run(reference, x), tolerance(scheme))
    for picked in (slice(1), slice(rows - 1, rows), slice(rows // 2, rows // 2 + 5)):
        assert torch.equal(run(ours, x[picked]), together[picked])


@pytest.mark.parametrize("scheme", [NVFP4, FP8_BY_BLOCK], ids=["nvfp4", "block"])
def test_gated_experts(scheme):
    torch.manual_seed(0)
    ours, reference = both(torch.bfloat16)
    stack, x = [made_up(scheme, 2 * 21, 144) for _ in range(3)], operand(ours, 20, 144)

    def run(ops, x, *batches):
        out, packed = torch.empty(len(x), 21), ops.pack_stack(3, stack.__getitem__, gated=True)
        ops.gated_linear(x, packed, Activation.SILU, out, batches=integers(batches))
        return out

    batches = [0, 0, 1], [2, 1, 19], [1, 20, 0]
    together = run(ours, x, *batches)
    assert_close(together, run(reference, x, *batches), 2 * tolerance(scheme))
    assert torch.equal(run(ours, x[-1:], [2, 0, 1]), together[-1:])


@SCHEMES
def test_every_code_is_decoded_exactly(scheme):
    ops, _ = both(torch.bfloat16)
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    codes = codes.masked_fill((codes & 127 == 127) & (scheme.codes == FP8), 0).view(scheme.codes)
    scales = torch.full([16, -(-16 * scheme.per_byte // scheme.group)], 0.5).to(scheme.scales)
    weight, x = Quantised(scheme, codes, scales, torch.full([16], 4.0)), 448 * torch.eye(16 * scheme.per_byte)
    ops.linear(x.to(ops.operand_dtype), ops.pack(weight), out := torch.empty(len(x), 16))
    assert torch.equal(out.T, 448 * unpack(weight))
