"""Matmuls at every row count and precision, since each has tiles of its own."""

import pytest
import torch
from back_ends import GPU_BACKENDS, OWN_ISA, on
from graphs import Builder, assert_agree

from specc.codegen.tvm.isa import ISAS
from specc.ir import ops
from specc.ir.formulas import operand

X, Y, Z = map(operand, range(3))


@pytest.mark.parametrize(
    "kind", [on(each, slow=each != OWN_ISA) for each in (*ISAS, *GPU_BACKENDS)], indirect=True
)
def test_matmul_at_every_row_count(kind):
    torch.manual_seed(0)
    g, results = Builder(), {}
    x, residual = g.input("x", 75), g.input("residual", 97)
    # The emulator has no CUDA half type.
    for dtype in ("float32", "bfloat16", "float16")[: 2 if kind == "tvm" else 3]:
        gate, up = (g.weight(torch.randn(97, 75) / 8, dtype) for _ in range(2))
        gated = ("add", ("mul", ("sigmoid", X), Y), Z)
        results[f"gated_{dtype}"] = g(ops.linear, x, [gate, up], gated, [residual])
        results[f"one_{dtype}"] = g(ops.linear, x, [g.weight(torch.randn(1, 75), dtype)], X, [])
        results[f"tied_{dtype}"] = g(ops.lookup, gate, g.input("ids", 1, "int32"), 0)
    tall = 430 if kind in ISAS else 70  # which a CPU's thread takes as several streams
    long = g(ops.concat, [x] * 15)  # which a GPU splits between blocks
    results["long"] = g(
        ops.linear, long, [g.weight(torch.randn(tall, 1125) / 30, "bfloat16")] * 2, ("mul", X, Y), []
    )
    results["mixed"] = g(ops.linear, x, [gate, g.weight(torch.randn(97, 75), "bfloat16")], ("sub", X, Y), [])
    # Inputs that bfloat16 holds exactly, since some kernels round them to it.
    batches = (
        {
            "x": (torch.randint(-99, 99, (rows, 75)) / 32).numpy(),
            "residual": torch.randn(rows, 97).numpy(),
            "ids": torch.randint(-2, 100, (rows, 1)).numpy(),
        }
        for rows in ([*range(1, 27), 40] if kind in ISAS else [1, 16, 17, 40])
    )
    assert_agree(g.finish(**results), kind, batches)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        on(kind, dtype, slow=kind != OWN_ISA)
        for kind in (*ISAS, "triton")
        for dtype in ("int8", "int4", "fp8")[: 2 if kind in ISAS else 3]
    ],
    indirect=["kind"],
)
def test_quantized_matmul_lookup_and_experts(kind, dtype):
    torch.manual_seed(0)
    g = Builder()
    x, residual, ids = g.input("x", 75), g.input("residual", 97), g.input("ids", 1, "int32")
    gate, up = (g.weight(torch.randn(97, 75) / 8, dtype) for _ in range(2))
    other = g.weight(torch.randn(97, 75) / 8, "int8" if dtype == "int4" else "float16")
    long, experts = (
        g.weight(torch.randn(rows, width) / 30, dtype) for rows, width in ((70, 1125), (480, 75))
    )
    results = {
        "gated": g(ops.linear, x, [gate, up], ("add", ("mul", ("sigmoid", X), Y), Z), [residual]),
        "mixed": g(ops.linear, x, [gate, other], ("sub", X, Y), []),
        "long": g(ops.linear, g(ops.concat, [x] * 15), [long], X, []),
        "routed": g(ops.routed_linear, x, experts, g(ops.top_k, g(ops.slice_columns, x, 1, 3), 2)[1], 141),
        "looked_up": g(ops.lookup, gate, ids, 0),
    }

    def batch(rows):
        """Activations that every kernel holds exactly, so that a wrong code cannot hide in their rounding."""
        values = torch.randint(-127, 128, (rows, 75))
        values[:, ::5] = 127
        tables = {"residual": torch.randn(rows, 97), "ids": torch.randint(-2, 100, (rows, 1))}
        return {name: each.numpy() for name, each in (tables | {"x": values / 128}).items()}

    counts = (1, 2, 16, 17, 33, 40) if kind in ISAS else (1, 17)
    assert_agree(g.finish(**results), kind, map(batch, counts), 2e-4)
