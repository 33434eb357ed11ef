"""Machine code is reused while all that decides it is unchanged."""

import shutil
import subprocess
from dataclasses import replace

import pytest

import specc.codegen.tvm.kernels  # noqa: F401  (fills EMITTERS)
from specc import cache
from specc.codegen.plan.calls import Shape
from specc.codegen.triton import assemble as triton_assembly
from specc.codegen.tvm import objects
from specc.codegen.tvm.cuda import lower as cuda
from specc.codegen.tvm.isa import ISAS
from specc.ir import ops
from specc.ir.formulas import operand

ROWS = Shape(4, 16, 16, "float32")
TRITON_KERNEL = """
@triton.jit
def {}(data):
    tl.store(data, {})
"""


def damage_every_entry():
    for entry in cache.entries():
        for file in entry.path.iterdir():
            data = bytearray(file.read_bytes())
            data[len(data) // 2] ^= 1
            file.write_bytes(data)


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(given) or function(*given, **more))
    return calls


def scaled(factor, rows=ROWS, isa="avx2"):
    return objects.kernel_objects([(ops.pointwise, (rows, ("mul", operand(0), factor), (rows,)))], ISAS[isa])


def test_a_cpu_kernel_is_built_again_only_when_it_must_be(monkeypatch):
    builds = spy(monkeypatch, objects, "build")
    first = scaled(0.0)
    assert scaled(0.0) == first and len(builds) == 1
    others = [scaled(-0.0), scaled(0.0, replace(ROWS, width=9)), scaled(0.0, isa="portable")]
    assert len({each.code for (each,) in [first, *others]}) == len(builds) == 4
    damage_every_entry()
    assert scaled(0.0) == first and len(builds) == 5
    monkeypatch.setattr(cache, "generator_key", lambda *libraries: "newer")
    assert scaled(0.0) == first and len(builds) == 6


def test_a_stored_kernel_has_its_routines_and_scratch(monkeypatch):
    matrix = Shape(32, 16, 16, "float32", is_weight=True, is_tiled=True)
    call = ops.linear, (Shape(4, 32, 32, "float32"), ROWS, (matrix,), operand(0), ())
    (first,) = objects.kernel_objects([call], ISAS["portable"])
    assert first.callees and first.private_bytes + first.shared_bytes
    for entry in cache.entries():
        if not entry.label.startswith("linear"):
            cache.discard(entry.kind, entry.key)
    monkeypatch.setattr(objects, "build", pytest.fail)
    assert objects.kernel_objects([call], ISAS["portable"]) == [first]


def test_triton_compiles_only_the_kernels_that_it_has_not_seen(tmp_path, monkeypatch):
    compiled = []

    def compile_in_workers(folder, requests, architecture):
        compiled.extend(requests)
        for name in requests:
            (folder / f"{name}.cubin").write_text(f"{name}\n{len(compiled)}")
        return {name: {"file": f"{name}.cubin", "threads": len(compiled)} for name in requests}

    def assemble(value="2", warps=4, architecture="sm_90", header=""):
        shutil.rmtree(folder := tmp_path / "artifact", ignore_errors=True)
        folder.mkdir()
        source = header + TRITON_KERNEL.format("one", "1") + TRITON_KERNEL.format("two", value)
        (folder / triton_assembly.SOURCE_FILE).write_text(source)
        before, requests = len(compiled), {"one": {"warps": 4}, "two": {"warps": warps}}
        binaries = triton_assembly.assemble(folder, requests, architecture)
        return (
            compiled[before:],
            binaries,
            [(folder / each["file"]).read_text() for each in binaries.values()],
        )

    monkeypatch.setattr(triton_assembly, "_compile_in_workers", compile_in_workers)
    names, *first = assemble()
    assert names == ["one", "two"] and assemble() == ([], *first)
    assert assemble(value="3")[0] == assemble(warps=8)[0] == ["two"]
    assert assemble(architecture="sm_80")[0] == assemble(header="import math")[0] == names
    damage_every_entry()
    assert assemble()[0] == names
    monkeypatch.setenv("TRITON_PTXAS_PATH", "another")
    assert assemble()[0] == names


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_runs_once_for_each_source_and_architecture(tmp_path, monkeypatch):
    runs = spy(monkeypatch, subprocess, "run")

    def assemble(value, architecture):
        (tmp_path / cuda.CUBIN_FILE).unlink(missing_ok=True)
        (tmp_path / cuda.SOURCE_FILE).write_text(f"__global__ void store(int *x) {{ *x = {value}; }}")
        cuda.assemble(tmp_path, architecture)
        return (tmp_path / cuda.CUBIN_FILE).read_bytes()

    cubins = [assemble(1, "sm_90"), assemble(1, "sm_90"), assemble(2, "sm_90"), assemble(1, "sm_80")]
    assert cubins[0] == cubins[1]
    assert len(set(cubins)) == sum("--cubin" in command for (command,) in runs) == 3
