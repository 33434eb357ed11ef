"""The GPU's layout and Triton's kernels, for schemes that between them have every feature of the form."""

import numpy as np
import pytest
import torch
from graphs import Builder, Runner
from prequantized import as_matrix, random_rows
from published_schemes import SCHEMES
from tiers import in_tiers

from specc.codegen.weights import fragments
from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import add_input
from specc.ir.types import Type

X, Y = map(operand, range(2))


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme_survives_the_layout(name):
    torch.manual_seed(0)
    rows = random_rows(scheme := SCHEMES[name], 32, 600)
    stored = fragments.packed(rows).flatten()
    assert len(stored) == fragments.stored_bytes(32, 600, scheme)
    assert fragments.unpacked(stored, 20, 600, scheme).values().equal(rows.values()[:20])
    assert 8 * fragments.stored_bytes(16, 3072, scheme) / (16 * 3072) < 1.05 * scheme.bits_a_weight


def assert_close(found, expected, sizes):
    """Within float32's rounding. Weights that were rounded to 16 bits would be a hundred times further."""
    assert (abs(found - expected) <= 2e-6 * sizes).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", in_tiers(SCHEMES, ["Q5_K"], ["IQ4_XS", "NVFP4", "odd spans"]))
def test_matmul_experts_and_lookup_take_the_exact_weights(gpu, name):
    torch.manual_seed(0)
    g, width, scheme = Builder(), 300, SCHEMES[name]
    rows, x, ids = random_rows(scheme, 64, width), g.input("x", width), g.input("ids", 1, "int32")
    weight, matrix = g.weight(as_matrix(rows), scheme.name), rows.values().double().numpy()
    graph = g.finish(
        product=g(ops.linear, x, [weight], X, []),
        routed=g(ops.routed_linear, x, weight, ids, 30),
        looked_up=g(ops.lookup, weight, g.input("entries", 1, "int32"), 0),
    )
    # The first rows show single weights.
    inputs = torch.cat([torch.eye(width)[5::37], torch.randn(3, width)]).bfloat16().double().numpy()
    found = Runner(graph, "triton")(x=inputs, ids=[[1]] * 11, entries=[[3], [63], [24]] + [[9]] * 8)
    sizes = abs(inputs).sum(1, keepdims=True) * abs(matrix).max(1)
    assert_close(found["product"], inputs @ matrix.T, sizes)
    assert np.array_equal(found["routed"], found["product"][:, 32:62])
    assert np.array_equal(found["looked_up"][:4], matrix[[3, 63, 24, 9]])


@pytest.mark.gpu
@pytest.mark.parametrize("pair", in_tiers(["Q4_K AWQ", "Q6_K int8", "MXFP4 fp8"], [], ["Q4_K AWQ"]))
def test_a_gate_of_two_schemes_has_the_same_bits_in_every_tile(gpu, pair):
    """1,088 columns are summed in two parts."""
    torch.manual_seed(0)
    g, width = Builder(), 1088
    gate = [random_rows(SCHEMES[name], 32, width) for name in pair.split()]
    weights = [g.weight(as_matrix(each), each.scheme.name) for each in gate]
    x = add_input(g.graph, "x", Type("rows", 257, width))
    run = Runner(g.finish(out=g(ops.linear, x, weights, ("sub", X, Y), [])), "triton")
    inputs, (first, second) = torch.randn(257, width).bfloat16().double(), (x.values().double() for x in gate)
    whole, sizes = run(x=inputs.numpy())["out"], inputs.abs() @ (first.abs() + second.abs()).T
    assert_close(whole, (inputs @ (first - second).T).numpy(), sizes.numpy())
    for count in (1, 9, 17):
        assert np.array_equal(run(x=inputs[-count:].numpy())["out"], whole[-count:]), count
