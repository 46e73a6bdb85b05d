"""Makes the CPU kernels take the code of another kind of CPU. It must run before they are imported.

LLVM splits wide vectors to fit any CPU. The instructions that this one may lack are replaced by what Intel's manual
says that they compute, overflow and saturation included.
"""

from llvmlite import ir

from actors_engine.gpu.kernels.cpu import target

# The lanes of a register, and whether there are dot products of bytes and of bfloat16.
CPUS = {
    "avx2": (8, False, False),
    "avx-vnni": (8, True, False),
    "avx512": (16, False, False),
    "avx512-bf16": (16, True, True),
    "portable": (8, False, False),  # neither x86 nor Arm
}


def imitate(cpu):
    lanes, target.BYTE_DOT, target.BF16_DOT = CPUS[cpu]
    target.REGISTER_LANES = lanes
    target.PANEL = 2 * lanes
    target.STRIP = 4 * lanes
    target.TILE_ROWS = lanes * 3 // 4
    from actors_engine.gpu.kernels.cpu import dot_products, tile

    tile.dot_pairs = _dot_pairs
    dot_products.X86 = cpu != "portable"
    dot_products.ARM = False
    dot_products.call = _instruction
    dot_products._in_this_order = lambda b, vector: vector


def _dot_pairs(b, left, right, addend):
    from actors_engine.gpu.kernels.cpu.simd import multiply_add

    for half in (lambda words: b.and_(words, words.type(-65536)), lambda words: b.shl(words, words.type(16))):
        addend = multiply_add(b, b.bitcast(half(left), addend.type), b.bitcast(half(right), addend.type), addend)
    return addend


def _instruction(b, name, returns, *operands):
    from actors_engine.gpu.kernels.cpu.simd import I32, call, shuffle

    def sums_of_products(left, right, run, extend_left):
        words = ir.VectorType(I32, left.type.count)
        products = b.mul(extend_left(left, words), b.sext(right, words))
        total = ir.VectorType(I32, words.count // run)(None)
        for first in range(run):
            total = b.add(total, shuffle(b, products, products, list(range(first, words.count, run))))
        return total

    if "vpdpbusd" in name:
        return b.add(operands[0], sums_of_products(*operands[1:], 4, b.zext))
    if "pmaddubs" in name or "pmadd.ub" in name:
        sums = sums_of_products(*operands, 2, b.zext)
        for limit, function in [(2**15 - 1, "smin"), (-(2**15), "smax")]:
            sums = call(b, f"llvm.{function}.v{returns.count}i32", sums.type, sums, sums.type(limit))
        return b.trunc(sums, returns)
    if "pmaddw" in name or "pmadd.wd" in name:
        return sums_of_products(*operands, 2, b.sext)
    assert "pshuf.b" in name
    table, indices = operands
    found = returns(None)
    for index in range(16):  # each run of sixteen bytes has its own table
        entries = shuffle(b, table, table, [byte // 16 * 16 + index for byte in range(returns.count)])
        found = b.select(b.icmp_unsigned("==", indices, returns(index)), entries, found)
    return found
