"""The matmuls on packed weights: against the unpacked weights, and each row against itself alone."""

from dataclasses import replace

import pytest
import torch

from actors_engine.gpu.kernels.cuda.matrices import scaling_of
from actors_engine.gpu.kernels.interface import Rows
from actors_engine.gpu.kernels.options import Activation
from actors_engine.gpu.weights.codes import Codes
from actors_engine.gpu.weights.gguf_blocks import BLOCK_TYPES
from actors_engine.gpu.weights.quantised import FP8, Quantised, join, scheme_of, unpack
from support.kernels import HEAVY, TESTED, assert_close, both, integers, rounded_for
from support.schemes import INTEGER_SCHEMES, SCHEMES, made_up

# These differ from those that always run only in how they combine the same kinds of code and scale.
SLOW = "Q4_0", "Q5_1", "Q5_K", "Q8_0", "IQ4_NL", "int4", "w4a16", "w8a8", "gptq8", "Q4_K-cut"
LIGHT = "Q4_K", "awq", "nvfp4", "block", "row"  # one for each way in which a GPU applies the scales
CPU_ONLY = pytest.mark.skipif(TESTED != "cpu", reason="of the CPU's integer arithmetic")


def each(names):
    cases = []
    for name in names:
        marks = [pytest.mark.slow] * (name in SLOW) + [HEAVY] * (name not in LIGHT)
        cases.append(pytest.param(SCHEMES[name], id=name, marks=marks))
    return pytest.mark.parametrize("scheme", cases)


def operand(ops, rows, inputs):
    """Exact in fp8 too, once each row's runs of 128 are scaled to its limit."""
    x = (torch.randn(rows, inputs) * 100).clamp(-448, 448).to(FP8).float()
    x[:, ::128] = 448
    sizes = 2.0 ** torch.randint(-9, -6, (rows, -(-inputs // 128)))
    return (x * sizes.repeat_interleave(128, 1)[:, :inputs]).to(ops.operand_dtype)


def tolerance(scheme):
    """A card's fp8 tensor cores add with some 14 bits."""
    return 2e-3 if TESTED == "cuda" and scheme.codes is Codes.FP8 and torch.cuda.is_available() else 2e-5


def as_multiplied(ops, weight):
    """A GPU rounds the weights of small groups to the model's dtype."""
    is_rounded = TESTED == "cuda" and isinstance(weight, Quantised) and scaling_of(weight.scheme) == "weights"
    return unpack(weight).to(ops.dtype) if is_rounded else weight


def product(ops, x, matrix):
    ops.linear(x.to(ops.operand_dtype), matrix, out := torch.empty(len(x), matrix.outputs))
    return out


@each(SCHEMES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 2), (3, 70, 256), (37, 33, 300)])
def test_matmul(scheme, rows, outputs, inputs):
    torch.manual_seed(0)
    ours, reference = both(torch.bfloat16)
    inputs += -inputs % scheme.codes.alignment
    weight, bias, x = made_up(scheme, outputs, inputs), torch.randn(outputs), operand(ours, rows, inputs)

    def run(ops, x, weight=weight):
        ops.linear(x, ops.pack(weight, bias), out := torch.ones(len(x), outputs), add=True)
        return out

    together = run(ours, x)
    assert ours.pack(weight).weight.element_size() == 1
    expected = run(reference, rounded_for(ours, scheme, x), as_multiplied(ours, weight))
    assert_close(together, expected, tolerance(scheme))
    for picked in (slice(1), slice(rows - 1, rows), slice(rows // 2, rows // 2 + 5)):
        assert torch.equal(run(ours, x[picked]), together[picked])


@CPU_ONLY
@each(INTEGER_SCHEMES)
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(scheme):
    ops, _ = both(torch.bfloat16)
    matrix, x = ops.pack(made_up(scheme, 70, 544)), torch.randn(135, 544)
    alone = torch.cat([product(ops, row[None], matrix) for row in x])
    for rows in (*range(2, 10), 64, 65, 135):
        assert torch.equal(product(ops, x[-rows:], matrix), alone[-rows:])


@CPU_ONLY
@each(INTEGER_SCHEMES)
def test_in_float32_it_gives_the_bits_of_the_unpacked_matrix(scheme):
    ops, _ = both(torch.float32)
    inputs = 300 + -300 % scheme.codes.alignment
    weight, x = made_up(scheme, 70, inputs), torch.randn(9, inputs)
    assert torch.equal(product(ops, x, ops.pack(weight)), product(ops, x, ops.pack(unpack(weight))))


@each(INTEGER_SCHEMES)
def test_embeddings_are_read_from_the_packed_matrix(scheme):
    ops, _ = both(torch.bfloat16)
    weight, tokens = made_up(scheme, 70, 288), torch.randperm(70).int()
    rows = Rows(integers([0] * 70), integers(range(70)), None)
    ops.embed(tokens[None], rows, ops.pack(weight), 3.0, out := torch.empty(70, 288))
    assert torch.equal(out, unpack(weight)[tokens] * 3)


@CPU_ONLY
def test_every_exponent_is_read_as_unpack_reads_it():
    ops, _ = both(torch.bfloat16)
    weight = replace(made_up(SCHEMES["MXFP4"], 1, 256 * 32), scales=torch.arange(256).to(torch.uint8)[None])
    rows = Rows(integers([0]), integers([0]), None)
    ops.embed(integers([[0]]), rows, ops.pack(weight), 1.0, out := torch.empty(weight.shape))
    assert torch.equal(out, unpack(weight))


def with_unit_scales(scheme, codes, high_bits):
    """Every scale and factor is 1, so that float32 holds all sums exactly."""
    tensors = {"codes": codes.view(scheme.codes.dtype)}
    inputs = codes.shape[1] * scheme.codes.per_byte
    for name, field in scheme.fields.items():
        number = high_bits if name == "high_bits" else 127 if field.dtype == torch.uint8 else 1
        tensors.setdefault(name, torch.full([len(codes), field.width(inputs)], number).to(field.dtype))
    return Quantised(scheme, **tensors)


@CPU_ONLY
@each(INTEGER_SCHEMES)
def test_the_largest_sums_are_exact(scheme):
    ops, _ = both(torch.bfloat16)
    weight = with_unit_scales(scheme, torch.arange(256).to(torch.uint8)[:, None].repeat(1, 64), high_bits=-1)
    x = torch.tensor([127.0, -127, 127])[:, None].repeat(1, weight.shape[1])
    x[2, ::2] = -127
    matrix = ops.pack(weight)
    assert torch.equal(product(ops, x, matrix), x @ unpack(weight).T)
    assert torch.equal(product(ops, x[:1], matrix), x[:1] @ unpack(weight).T)


@each(["int8", "nvfp4", "block", "row", "cut"])
def test_every_code_is_decoded_exactly(scheme):
    ops, _ = both(torch.bfloat16)
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16)
    weight = with_unit_scales(scheme, codes.masked_fill((codes & 127 == 127) & (scheme.codes is Codes.FP8), 0), 0)
    weight = replace(weight, scales=(weight.scales.float() / 2).to(scheme.scales), factors=weight.factors * 4)
    size = 127 if scheme.codes.is_integer else 448  # which rounding leaves as it is
    assert torch.equal(product(ops, size * torch.eye(weight.shape[1]), ops.pack(weight)).T, size * unpack(weight))


@CPU_ONLY
@pytest.mark.parametrize("value", [0.0, 1e-42, torch.nan, torch.inf])
def test_rounding_keeps_zeros_and_does_not_hide_what_is_not_finite(value):
    ops, _ = both(torch.bfloat16)
    x = torch.zeros(2, 64)
    x[0, 37] = value
    first, second = product(ops, x, ops.pack(made_up(SCHEMES["Q4_K"], 8, 64)))
    assert (first == 0).all() if value < 1 else not first.isfinite().any()
    assert (second == 0).all()


@each(["nvfp4", "block", "Q4_K"])
def test_gated_experts(scheme):
    torch.manual_seed(0)
    ours, reference = both(torch.bfloat16)
    rows = 90 if TESTED == "cpu" else 20  # there, more than a block of rounded rows
    stack, x = [made_up(scheme, 2 * 21, 144) for _ in range(3)], operand(ours, rows, 144)

    def run(ops, x, *batches, stack=stack):
        out, packed = torch.empty(len(x), 21), ops.pack_stack(3, stack.__getitem__, gated=True)
        ops.gated_linear(x, packed, Activation.SILU, out, batches=integers(batches))
        return out

    batches = [0, 0, 1], [2, 1, rows - 1], [1, rows, 0]
    together = run(ours, x, *batches)
    multiplied = [as_multiplied(ours, weight) for weight in stack]
    assert_close(
        together, run(reference, rounded_for(ours, scheme, x), *batches, stack=multiplied), 2 * tolerance(scheme)
    )
    assert torch.equal(run(ours, x[-1:], [2, 0, 1]), together[-1:])


@CPU_ONLY
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "f32"])
def test_each_head_is_a_product_of_its_own(dtype):
    ops, _ = both(dtype)
    stack, x = [made_up(SCHEMES["Q6_K"], 40, 48) for _ in range(3)], operand(ops, 70, 3 * 48)
    ops.linear_per_head(x, ops.pack_stack(3, stack.__getitem__), out := torch.empty(70, 3 * 40))
    apart = [product(ops, columns, ops.pack(weight)) for columns, weight in zip(x.split(48, 1), stack, strict=True)]
    assert torch.equal(out, torch.cat(apart, 1))


@pytest.mark.parametrize("gated", [False, pytest.param(True, marks=CPU_ONLY)])
def test_parts_of_different_schemes_stay_packed(gated):
    torch.manual_seed(0)
    ops, _ = both(torch.bfloat16)
    parts = [
        made_up(SCHEMES["Q4_K"], 41, 256),
        (torch.randn(9, 256) / 16).bfloat16(),
        made_up(SCHEMES["Q6_K"], 20, 256),
    ]
    bias, x = torch.randn(70), operand(ops, 5, 256)
    products = [rounded_for(ops, scheme_of(part), x) @ unpack(as_multiplied(ops, part)).float().T for part in parts]
    expected = torch.cat(products, 1) + bias
    matrix = (ops.pack_gated if gated else ops.pack)(join(parts), bias)
    if TESTED == "cpu":
        assert [part.rounds_activations for part in matrix.parts] == [True, False, True]
    else:
        assert [part.weight.dtype for part in matrix.parts] == [torch.uint8, torch.bfloat16, torch.uint8]
    if gated:
        ops.gated_linear(x, matrix, Activation.SILU, out := torch.empty(5, 35))
        assert_close(out, torch.nn.functional.silu(expected[:, :35]) * expected[:, 35:], 4e-5)
    else:
        assert_close(product(ops, x, matrix), expected)


@CPU_ONLY
def test_experts_may_have_gates_and_ups_of_different_schemes():
    torch.manual_seed(0)
    ours, reference = both(torch.bfloat16)
    stack = [join([made_up(SCHEMES[name], 21, 256) for name in ("Q4_K", "Q6_K")]) for _ in range(2)]
    x = operand(ours, 5, 256)

    def run(ops, x):
        out, packed = torch.empty(5, 21), ops.pack_stack(2, stack.__getitem__, gated=True)
        ops.gated_linear(x, packed, Activation.SILU, out, batches=integers([[0, 0, 2], [1, 2, 3]]))
        return out

    assert_close(run(ours, x), run(reference, rounded_for(ours, SCHEMES["Q4_K"], x)), 4e-5)


@CPU_ONLY
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q5_0", "IQ4_XS", "MXFP4"])
def test_a_packed_matrix_takes_about_the_bytes_of_its_file(name):
    ops, _ = both(torch.bfloat16)
    kind = BLOCK_TYPES[name]
    assert ops.pack(made_up(kind.scheme, 64, 512)).weight.nbytes <= 1.03 * 64 * 512 / kind.weights * kind.nbytes
