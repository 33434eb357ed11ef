"""ARM's kernels: their choice, their assembly and cross-compiling. `make test-arm` also runs them."""

import re
import shutil
from dataclasses import replace

import pytest
from arm import COMPILER, running
from kit import greedy, tokens
from tiers import beyond_ci, in_tiers

import specc
from specc.codegen.tvm.isa import ISAS, best_isa
from specc.codegen.tvm.kernel import Library
from specc.codegen.tvm.kernels.quantized_panels import panels_for
from specc.codegen.tvm.objects import build
from specc.ir.schemes import E2M1, Field, Scheme
from specc.runtime.executors import machine

off_arm = pytest.mark.skipif(not ISAS["neon"].is_foreign, reason="this machine is an ARM one")
_TABLE = Scheme(4, (Field("e8m0", 32),), table=E2M1).name
_HALVES = Scheme(6, (Field("f16", 256), Field("s8", 16)), zero=32).name
# An instruction set, the weights, their instruction, and how many of it the largest tile has for a block.
LOOPS = {
    "widened": ("neon", "bfloat16", "fmla", 24 * 16),
    "bfdot": ("neon_bf16", "bfloat16", "bfdot", 24 * 16),
    "smmla": ("neon_i8mm", "int4", "smmla", 4 * 8 * 4),
    "f16": ("neon", "float16", "fmla", 24 * 16),
    "f32": ("neon", "float32", "fmla", 24 * 16),
    "sdot": ("neon_dot", "int8", "sdot", 4 * 8 * 8),
    "table": ("neon_dot", _TABLE, "sdot", 4 * 8 * 8),
    "halves": ("neon_i8mm", _HALVES, "smmla", 4 * 8 * 4),
    "smlal": ("neon", "int4", "smlal2", 4 * 8 * 16),
    "fp8": ("neon", "fp8", "fmla", 4 * 8 * 33),
}


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("fp asimd evtstrm crc32 cpuid", "neon"),
        ("fp asimd atomics fphp asimdhp asimdrdm lrcpc asimddp ssbs", "neon_dot"),
        ("fp asimd asimddp bf16", "neon_dot"),
        ("fp asimd asimddp i8mm", "neon_i8mm"),
        ("fp asimd asimddp sve svei8mm svebf16 i8mm bf16 dgh", "neon_bf16"),
    ],
)
def test_the_features_choose_the_kernels(features, name, tmp_path, monkeypatch):
    (info := tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {features}\nCPU part\t: 0xd40\n")
    monkeypatch.setattr(machine, "_CPU_INFO", info)
    assert best_isa(machine.cpu_features()).name == name
    assert "0xd40" in machine.cpu_name()


def inner_loops(isa, dtype, instruction):
    """Those with the instruction, each from a label to the branch back to it."""
    library = Library(isa)
    panel = library.written(panels_for(library, dtype).multiplier())
    tiles = [library.written(each) for each in panel.callees] or [panel]
    assembly = "".join(build(each, isa).inspect_source("s") for each in tiles)
    loops = re.finditer(r"^(\.LBB\w+):\n(?:(?!\.LBB).*\n)*?\tb.*\t\1$", assembly, re.MULTILINE)
    return [each[0] for each in loops if f"\t{instruction}\t" in each[0]]


def stack_accesses(loops, kind):
    return max(len(re.findall(rf"\t{kind}\w+\t[qds]\d.*\[sp", each)) for each in loops)


@pytest.mark.parametrize("case", in_tiers(LOOPS, ["bfdot"], ["widened", "smmla", "sdot", "table"]))
def test_the_matmul_keeps_its_sums_in_registers(case):
    name, dtype, instruction, count = LOOPS[case]
    loops = inner_loops(ISAS[name], dtype, instruction)
    assert max(each.count(f"\t{instruction}\t") for each in loops) == count
    assert stack_accesses(loops, "st") == 0
    assert stack_accesses(loops, "ld") <= (
        2 if case == "smlal" else 0
    )  # values that the loop does not change


@pytest.mark.slow
def test_a_taller_tile_is_seen_to_spill():
    assert stack_accesses(inner_loops(replace(ISAS["neon"], accumulators=7), "float32", "fmla"), "st")


@off_arm
def test_a_compiler_for_this_machine_is_refused(target, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(specc.SpeccError, match=f"neon_dot is for aarch64.*cross compiler in CC.*{COMPILER}"):
        specc.compile(target, isa="neon_dot")


@off_arm
@beyond_ci
@pytest.mark.skipif(not shutil.which(COMPILER), reason=f"needs {COMPILER}")
def test_a_cross_compiled_artifact_is_refused_here(target, near_miss, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", COMPILER)
    with specc.compile(target, near_miss, tmp_path / "out", isa="neon", max_draft_tokens=5) as model:
        plan = model.artifact.plan
    assert (plan.machine, plan.cpu_features) == ("Linux aarch64", ("asimd",))
    with pytest.raises(specc.SpeccError, match="compiled for Linux aarch64"):
        specc.load(tmp_path / "out")


@beyond_ci
def test_speculation_gives_the_tokens_of_the_source_model(target, near_miss):
    prompt, sampled = tokens(9), {"max_tokens": 30, "temperature": 0.9, "seed": 5}
    with (
        running("neon"),
        specc.compile(target, near_miss, isa="neon", max_draft_tokens=5, threads=2) as model,
    ):
        drafted = model.generate(prompt, max_tokens=30, draft_tokens=5)
        assert drafted.token_ids == greedy(lambda ids: target(ids).logits, prompt, 30)
        assert drafted.stats.tokens_per_round > 1.2
        plain, other = (model.generate(prompt, draft_tokens=each, **sampled) for each in (0, 5))
        assert other.token_ids == plain.token_ids
