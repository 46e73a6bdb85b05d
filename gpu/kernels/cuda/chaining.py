"""Programmatic dependent launch: from sm_90 on, a kernel starts up while the one before it is still running.

Every kernel takes CHAINED, and calls `await_earlier_kernels` before it touches anything but weights. As each waits for
the one before it, it has then waited for all.
"""

import triton
from triton.language import constexpr
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_earlier_kernels(CHAINED: constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()
        gdc_wait()
