"""The case of a mixture of experts: routing, the experts' matmuls, and the sum of their results."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.interface import Kernels, Routes
from ..kernels.options import Experts, PlainActivation, Scoring
from ..weights.quantised import Scheme
from .comparison import tolerance
from .dense import DISTINCT_OUTPUTS
from .inputs import Inputs, to_device, unwritten
from .rowwise import DISTINCT_ROWS, RowwiseCase
from .shapes import Shapes

# A real layer's experts take gigabytes. These are as many and are routed alike, but are narrower.
MAX_HIDDEN_SIZE = 384
MAX_EXPERT_SIZE = 256


def experts_case(ops: Kernels, reference: Kernels, shapes: Shapes, scheme: Scheme | None) -> RowwiseCase:
    experts = shapes.experts
    assert experts
    width = min(shapes.hidden_size, MAX_HIDDEN_SIZE)
    size = min(experts.size, MAX_EXPERT_SIZE)
    inputs = Inputs(ops.dtype)
    gate_ups = inputs.weight(DISTINCT_OUTPUTS, width, scheme)
    downs = inputs.weight(DISTINCT_OUTPUTS, size, scheme)
    is_gated = not isinstance(shapes.activation, PlainActivation)
    gate_up_outputs = inputs.integers(DISTINCT_OUTPUTS, experts.count, (1 + is_gated) * size)
    down_outputs = inputs.integers(DISTINCT_OUTPUTS, experts.count, width)
    x = inputs.activations(DISTINCT_ROWS, width)
    residual = inputs.normal(DISTINCT_ROWS, width) / 100
    # They are given, not computed, so that rounding cannot change a row's choice.
    logits = inputs.normal(DISTINCT_ROWS, experts.count)
    bias = inputs.normal(experts.count) / 10 if experts.scoring is Scoring.SIGMOID else torch.zeros(experts.count)
    gate_up_biases = inputs.normal(experts.count, 2 * size) / 10
    down_biases = inputs.normal(experts.count, width) / 10

    def prepare(kernels: Kernels) -> Callable[[Tensor], Tensor]:
        device = kernels.device
        gate_up = kernels.pack_stack(experts.count, lambda expert: gate_ups[gate_up_outputs[expert]], gated=is_gated)
        down = kernels.pack_stack(experts.count, lambda expert: downs[down_outputs[expert]])
        if shapes.expert_biases:
            gate_up = kernels.with_biases(gate_up, to_device(device, gate_up_biases), gated=True)
            down = kernels.with_biases(down, to_device(device, down_biases))
        device_x = to_device(device, x)
        device_residual = to_device(device, residual)
        device_logits = to_device(device, logits)
        device_bias = to_device(device, bias)

        def run(rows: Tensor) -> Tensor:
            choices = len(rows) * experts.chosen
            routes = _empty_routes(kernels, experts, len(rows))
            gathered = unwritten(device, [choices, width], kernels.operand_dtype)
            gated = unwritten(device, [choices, size], kernels.operand_dtype)
            results = unwritten(device, [choices, width], torch.float32)
            out = to_device(device, device_residual[rows])

            kernels.route(to_device(device, device_logits[rows]), device_bias, experts, routes)
            kernels.gather(to_device(device, device_x[rows], kernels.operand_dtype), routes.sources, gathered)
            if isinstance(shapes.activation, PlainActivation):
                ups = unwritten(device, [choices, size], torch.float32)
                kernels.linear(gathered, gate_up, ups, batches=routes.batches)
                kernels.activate(ups, shapes.activation, gated)
            else:
                kernels.gated_linear(gathered, gate_up, shapes.activation, gated, batches=routes.batches)
            kernels.linear(gated, down, results, batches=routes.batches)
            kernels.combine(results, routes, out)
            return out

        return run

    expected = prepare(reference)(torch.arange(DISTINCT_ROWS))
    return RowwiseCase(prepare(ops), expected, 2 * tolerance(ops, scheme), experts.chosen * width)


def _empty_routes(ops: Kernels, experts: Experts, rows: int) -> Routes:
    zeros = ops.device.zeros
    return Routes(
        experts=zeros([rows, experts.chosen], torch.int32),
        weights=zeros([rows, experts.chosen], torch.float32),
        places=zeros([rows, experts.chosen], torch.int32),
        sources=zeros([rows * experts.chosen], torch.int32),
        batches=zeros([experts.count, 3], torch.int32),
    )
