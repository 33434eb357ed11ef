"""The CPU's layout and kernels, for schemes that between them have every feature of the form."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from back_ends import OWN_ISA
from graphs import Builder, Runner
from tiers import in_tiers

from specc.codegen.tvm.isa import ISAS
from specc.codegen.weights import packing
from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.lazy import lazy
from specc.ir.schemes import E2M1, OWN_SCHEMES, WHOLE_ROW, Field, Prequantized, Quantized, Scheme, scheme_of

_TWO_LEVELS = Field("f16", 256), Field("u6", 32)
SCHEMES = {
    "offsets": Scheme(5, _TWO_LEVELS, offsets=_TWO_LEVELS),
    "halves": Scheme(6, (Field("f16", 256), Field("s8", 16)), zero=32),
    "wide table": Scheme(4, (Field("bf16", 96),), table=(-128, 127, *range(-91, 92, 14))),
    "small table": Scheme(4, (Field("e4m3", 16), Field("f32", WHOLE_ROW, True)), table=E2M1, shift=1),
    "zeros": Scheme(3, (Field("e8m0", 32),), zero=Field("u3", 128)),
    "three planes": Scheme(7, (Field("f16", 48),), zero=3, offsets=(Field("f16", 32),)),
    "bytes": Scheme(8, (Field("f16", 32),), zero=128),
    "floats": Scheme(8, (Field("f32", 128),), is_float=True),
}
_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn}
ROWS, WIDTH = 448, 600  # enough panels for threads to take two or three side by side


def drawn(scheme):
    def numbers(field):
        shape = ROWS, field.count(WIDTH)
        if field.kind in _FLOATS:
            return (torch.rand(shape) + 0.1).to(_FLOATS[field.kind])
        return torch.randint(
            *{"e8m0": (124, 130), "e5m5": (600, 700)}.get(field.kind, [1 << field.bits]), shape
        )

    torch.manual_seed(0)
    codes = torch.randint(1 << scheme.bits, (ROWS, WIDTH), dtype=torch.uint8)
    # Rows of the extreme levels, on which sums in 16 bits would overflow first.
    codes[0], codes[1], codes[2] = 0, 1, (1 << scheme.bits) - 1
    if scheme.is_float:
        codes[codes & 127 == 127] = 126
    return Quantized(scheme, codes, list(map(numbers, scheme.fields)))


@pytest.mark.parametrize("scheme", (SCHEMES | OWN_SCHEMES).values(), ids=SCHEMES | OWN_SCHEMES)
def test_a_scheme_survives_its_name_and_its_layout(scheme):
    rows = drawn(scheme)
    stored = packing.packed(rows).flatten()
    assert scheme_of(scheme.name) == scheme
    assert len(stored) == ROWS // 32 * packing.panel_bytes(WIDTH, scheme)
    assert packing.unpacked(stored, 50, WIDTH, scheme).values().equal(rows.values()[:50])
    assert packing.panel_bytes(4096, scheme) * 8 / (32 * 4096) < 1.05 * scheme.bits_a_weight


@pytest.mark.parametrize("kind", in_tiers(ISAS, [OWN_ISA], ["avx2"]), indirect=True)
def test_matmul_and_lookup_of_every_scheme(kind):
    g, values, results = Builder(), {}, {}
    x, ids = g.input("x", WIDTH), g.input("ids", 1, "int32")
    for name, scheme in SCHEMES.items():
        rows = drawn(scheme)

        def read(start, stop, rows=rows):
            return replace(rows, codes=rows.codes[start:stop], numbers=[x[start:stop] for x in rows.numbers])

        weight = g.weight(lazy(Prequantized(scheme, (ROWS, WIDTH), read)), scheme.name)
        values[name] = rows.values().numpy()
        results |= {
            name: g(ops.linear, x, [weight], operand(0), []),
            f"{name} rows": g(ops.lookup, weight, ids, 0),
        }
    run = Runner(g.finish(**results), kind, threads=3)

    # Rows of one value, which shows one column, of equal values, which fill the sums, and of any.
    generator = np.random.default_rng(0)
    inputs = np.concatenate([np.eye(WIDTH)[7:600:19], np.ones((1, WIDTH)), generator.normal(size=(7, WIDTH))])
    chosen = generator.integers(ROWS, size=(40, 1))
    found = run(x=inputs, ids=chosen)
    for name, matrix in values.items():
        np.testing.assert_array_equal(found[f"{name} rows"], matrix[chosen[:, 0]], err_msg=name)
        error, sizes = abs(found[name] - inputs @ matrix.T), abs(inputs) @ abs(matrix.T)
        assert (error <= 0.02 * sizes + 1e-5 * abs(matrix).max()).all(), name
        assert np.median(error[33:, 3:] / sizes[33:, 3:]) < 1e-3, name
    for count in range(1, 11):
        fewer = run(x=inputs[-count:], ids=chosen[-count:])
        assert all(np.array_equal(fewer[name], found[name][-count:]) for name in SCHEMES)
    inputs[0, 77] = np.nan
    assert all(np.isnan(each[0]).all() for each in map(run(x=inputs, ids=chosen).get, SCHEMES))
