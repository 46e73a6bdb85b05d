"""The convolution and the scan: against the reference, and with the same bits however a sequence is cut."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from actors_engine.gpu.check.recurrent import (
    ZEROS,
    ConvolvedChannels,
    Run,
    ScannedHeads,
    StatePool,
    convolution_case,
    scan_case,
)
from actors_engine.gpu.kernels.options import Gating
from actors_engine.gpu.kernels.recurrences import UpdateRule
from support.kernels import HEAVY, assert_close, both, examples

LENGTH = 37
CASES = {
    "delta": scan_case(ScannedHeads(UpdateRule.DELTA, heads=4, key_heads=2, key_dim=13, value_dim=35), LENGTH),
    "mamba2": scan_case(ScannedHeads(UpdateRule.MAMBA2, heads=3, key_heads=1, key_dim=20, value_dim=7), LENGTH),
    "convolution": convolution_case(ConvolvedChannels(units=4, unit_channels=21, width=4, silu=True), LENGTH),
    "short convolution": convolution_case(ConvolvedChannels(units=2, unit_channels=3, width=2, silu=False), LENGTH),
    "wide convolution": convolution_case(ConvolvedChannels(units=1, unit_channels=16, width=16, silu=False), LENGTH),
}


def bits(pool):
    return pool.units.pages.view(torch.int32).clone()


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_states_are_the_references_and_nothing_else_is_written(name):
    """The run stores into its own source before it ends, and its last rows are stored nowhere."""
    ours, theirs = (StatePool(ops, CASES[name], 5) for ops in both(torch.float32))
    for runs in [[Run(0, 2, ZEROS, {2: 1})], [Run(5, 9, ZEROS, {9: 4}), Run(2, LENGTH, 1, {3: 1, 4: 0, 30: 2})]]:
        assert_close(ours.step(runs, padding=2), theirs.step(runs))
        torch.testing.assert_close(ours.units.pages, theirs.units.pages, atol=2e-5, rtol=2e-5, equal_nan=True)
    assert ours.units.pages[ours.units.tables[3]].isnan().all()


@HEAVY
@pytest.mark.parametrize("name", CASES)
@examples(15)
@given(cuts=st.sets(st.integers(1, LENGTH - 1), max_size=6))
@example(cuts={1, 2, 3, 20})
def test_a_row_and_a_state_have_the_same_bits_wherever_the_sequence_is_cut(name, cuts):
    ops, _ = both(torch.float32)
    at_once, in_steps = StatePool(ops, CASES[name], 2), StatePool(ops, CASES[name], 2)
    neighbour = Run(7, 10, ZEROS, {10: 1})
    whole = at_once.step([neighbour, Run(0, LENGTH, ZEROS, {LENGTH: 0})])
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), LENGTH], strict=True):
        runs = [neighbour] * (start % 2 == 0) + [Run(start, end, 0 if start else ZEROS, {end: 0})]
        assert torch.equal(in_steps.step(runs, padding=end % 3), whole[start:end])
    assert torch.equal(bits(in_steps), bits(at_once))


@pytest.mark.parametrize("gating", Gating)
def test_a_gate_may_be_whole_or_one_row_or_one_column(gating):
    x, gates = torch.randn(3, 37), torch.randn(3, 40) * 30
    for by in (gates[:, 2:39], gates[:1, :37].expand_as(x), gates[:, 5:6].expand_as(x)):
        ours, theirs = torch.empty(2, *x.shape)
        for ops, out in zip(both(torch.float32), (ours, theirs), strict=True):
            ops.multiply(x, by, out, gating=gating)
        assert_close(ours, theirs)
