"""Grids for 8 and 4 bits."""

import pytest
import torch

from specc.ir.errors import CompileError
from specc.ir.quantization import quantize


def squared_error(rows, dtype):
    return (quantize(rows, dtype).values() - rows).square().sum()


def symmetric_error(rows, dtype):
    """With one scale for 32 weights, which takes as many bits."""
    groups = rows.unflatten(1, (-1, 32))
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    step, low, high = (peak / 127, -127, 127) if dtype == "int8" else (peak / -8, -8, 7)
    return ((groups / step).round().clamp(low, high) * step - groups).square().sum()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("scale", [1e-4, 0.02, 30.0])
@pytest.mark.parametrize("tails", [3.0, 100.0])
def test_a_grid_is_closer_than_a_symmetric_scale_of_the_same_size(dtype, scale, tails):
    torch.manual_seed(0)
    rows = torch.distributions.StudentT(tails).sample((64, 256)) * scale
    assert squared_error(rows, dtype) < symmetric_error(rows, dtype)


@pytest.mark.parametrize(("dtype", "share"), [("int8", 0.01), ("int4", 0.1)])
def test_groups_that_are_zero_constant_or_of_one_sign(dtype, share):
    ramp = torch.linspace(1, 2, 32)
    rows = torch.stack([0 * ramp, 0 * ramp + 3, 0 * ramp - 3, ramp, -ramp, torch.eye(32)[5]])
    error = quantize(rows, dtype).values() - rows
    assert (error.abs().amax(1) <= share * rows.abs().amax(1) + 1e-6).all()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("value", [1e9, float("inf"), float("nan")])
def test_weights_out_of_range_are_refused(dtype, value):
    with pytest.raises(CompileError, match="use bf16 or f32"):
        quantize(torch.tensor([[value] + [0.0] * 31]), dtype)
