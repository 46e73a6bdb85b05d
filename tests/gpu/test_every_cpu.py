"""AVX2, AVX-512 and Arm give the same bits. Whichever this CPU is, it has to give these.

After a deliberate change of the arithmetic, `python -m support.cpu_digests` prints the new digests.
"""

import pytest
import torch

from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.kernels.cpu import kernels
from support.cpu_digests import CASES, digest

DIGESTS = {
    "bfloat16": "39e51ebe41ea",
    "block": "383a6e2f8253",
    "Q4_K": "1c4c568ba32a",
    "Q5_0": "a07574275152",
    "Q6_K": "f6daf9072b6d",
    "IQ4_XS": "f2aca6d1c2c6",
    "MXFP4": "5105ed530686",
    "nvfp4": "b8b8dd566a97",
    "awq": "4eb296502a4d",
    "int8": "68fd458a5bbc",
    "norm": "420eb5e83ad6",
    "attention": "9b7253d24192",
    "latent_attention": "2e48ed079b8a",
    "routing": "7f1a150ed32a",
    "sampling": "a3d1d91a1d52",
    "rope": "637b07592d15",
    "rounding": "726ab0b0b88f",
    "encoder": "8a24a3b553b7",
    "recurrence": "daa1aa03f700",
}


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_bits_of_every_other_cpu(name):
    assert digest(name) == DIGESTS[name]


def test_bf16_dot_products_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(kernels, "BF16_DOT", True)
    on, off = (load_kernels("cpu", torch.bfloat16, 1, bf16_dot_products=option) for option in (True, False))
    assert (on.operand_dtype, on.arithmetic) == (torch.bfloat16, "cpu, bf16 dot products")
    assert (off.operand_dtype, off.arithmetic) == (torch.float32, "cpu")
