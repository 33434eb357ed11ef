import re

import pytest

pytest.importorskip("tvm")

from specc.codegen.tvm import kernels  # noqa: F401  (fills EMITTERS)
from specc.codegen.tvm.isa import ISAS
from specc.codegen.tvm.kernel import EMITTERS, Kernel, Library
from specc.codegen.tvm.kernels.attention_tiles import PageRun, TileOperands, multiply, tile_height
from specc.codegen.tvm.kernels.panels import Panels
from specc.codegen.tvm.objects import build
from specc.ir.attention import KvHeads
from specc.ir.op import OPS
from specc.runtime.artifact.plan import machine_name


def test_every_op_has_a_kernel():
    assert set(EMITTERS) >= {op for op in OPS.values() if not op.is_composite}


@pytest.mark.skipif("x86_64" not in machine_name(), reason="reads x86 assembly")
@pytest.mark.parametrize(("name", "instruction"), [("avx512_bf16", "vdpbf16ps"), ("avx512", "vfmadd")])
def test_the_matmul_keeps_its_sums_in_registers(name, instruction):
    library = Library(ISAS[name])
    library.written(Panels(library, "bfloat16").multiplier())
    assembly = build(library.written("tile_bfloat16_12_1"), library.isa).inspect_source("s")
    tile = assembly.split("\ntile_bfloat16_12_1:")[1].split(".Lfunc_end")[0]
    assert tile.count(instruction) >= 12 * 2 * 16
    assert not [line for line in tile.splitlines() if "zmm" in line and ("%rsp" in line or "%rbp" in line)]


@pytest.mark.slow
@pytest.mark.skipif("x86_64" not in machine_name(), reason="reads x86 assembly")
@pytest.mark.parametrize(("name", "instruction"), [("avx2", "vpmaddwd"), ("avx512_vnni", "vpdpwssd")])
def test_attention_keeps_its_sums_in_registers(name, instruction):
    k, heads = Kernel("attention", library := Library(ISAS[name])), KvHeads(1, 128, 128, bits=8)
    multiply(k, "score", heads, "int32", 1, TileOperands(*[0] * 4), PageRun(*[0] * 7))
    assembly = build(library.written(*library.routines), library.isa).inspect_source("s")
    loops = [
        body for _, body in re.findall(r"\n(\.LBB\w+):((?:(?!\n\.LBB).)*?)\tj\w+\t\1\n", assembly, re.DOTALL)
    ]
    loops = [each for each in loops if instruction in each]
    assert len(loops) >= tile_height(library.isa)
    assert not [each for each in loops if re.search(r"\(%rsp\), %[yz]mm|[yz]mm\d+, \S*\(%rsp\)", each)]
