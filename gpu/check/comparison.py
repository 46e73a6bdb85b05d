"""How far a kernel's results are from the reference's, and how far they may be."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..device import Device
from ..kernels.interface import Kernels
from ..weights.codes import Codes
from ..weights.quantised import Scheme

FLOAT32_TOLERANCE = 1e-4  # for sums in another order; TF32 is beyond it
FP8_TOLERANCE = 0.06  # rounding activations to fp8 costs 3 to 4%
INT8_TOLERANCE = 0.012  # rounding them to int8 costs about 0.6%
WORST_TO_RMS = 6  # one value among millions may be so many times further off than the typical one


def tolerance(ops: Kernels, scheme: Scheme | None = None) -> float:
    """For one matmul. Rounding each of its operands to 16 bits costs about a fifth of this."""
    if scheme and scheme.codes is Codes.FP8 and ops.device.has_own_memory and ops.dtype != torch.float32:
        return FP8_TOLERANCE
    if scheme and scheme.codes.is_integer and ops.rounds_to_int8:
        return INT8_TOLERANCE
    return max(torch.finfo(ops.dtype).eps, FLOAT32_TOLERANCE)


@dataclass
class Comparison:
    """All that is found about one kernel. Errors are relative to the size of a row's values."""

    tolerance: float
    rms_error: float = 0.0
    worst_error: float = 0.0  # of a single value
    other_bits: list[str] = field(default_factory=list)  # the ways of batching that changed a row's bits

    @property
    def agrees(self) -> bool:
        return self.rms_error <= self.tolerance and self.worst_error <= WORST_TO_RMS * self.tolerance

    def against_reference(self, device: Device, ours: Tensor, expected: Tensor) -> None:
        """Both are on the device, where large results are compared much faster."""
        size = expected.square().mean(1, keepdim=True).sqrt().clamp(min=torch.finfo(torch.float32).tiny)
        distance = (ours.float() - expected).abs()
        self.rms_error = max(self.rms_error, _read(device, (distance / size).square().mean().sqrt()))
        self.worst_error = max(self.worst_error, _read(device, (distance / (size + expected.abs())).max()))

    def against_itself(self, device: Device, ours: Tensor, earlier: Tensor, how: str) -> None:
        if _read(device, (ours != earlier).any()):
            self.other_bits.append(how)


def _read(device: Device, scalar: Tensor) -> float:
    """NaN is read as infinity, which no `max` passes over."""
    value = float(device.read(scalar.float()))
    return math.inf if math.isnan(value) else value
