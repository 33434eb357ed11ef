"""Every kernel compiles for real GPUs at Qwen3-8B's sizes."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
import triton
from graphs import Builder
from published_schemes import SCHEMES
from tiers import beyond_ci

from specc.codegen.plan.architectures import ARCHITECTURES
from specc.codegen.triton.assemble import spills
from specc.codegen.triton.source import WRITERS
from specc.codegen.triton.tiles import TUNINGS
from specc.codegen.weights.file import WeightFile
from specc.compiler.backends import toolchain
from specc.compiler.compilation import SharedWork
from specc.compiler.pipeline import build_program
from specc.compiler.settings import Settings
from specc.drafters.formats.config import Config
from specc.drafters.formats.recognise import reader_for, skeleton
from specc.drafters.ngram import Ngram
from specc.frontend.sources.load import load_source
from specc.frontend.sources.stand_ins import stand_in, with_stand_ins
from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import operand
from specc.ir.graph import add_input, add_weight, call, inputs, outputs, type_of
from specc.ir.op import OPS
from specc.ir.ops.round.drafting import Span
from specc.ir.program import Program
from specc.ir.recurrence import Recurrence, log_offsets
from specc.ir.signature import Signature
from specc.ir.types import Type, paged, slotted
from specc.ir.weights import Weight, WeightTable

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
LAYER = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYER |= {"head_dim": 128, "vocab_size": 151936}
OTHER_GPUS = "sm_80", "sm_100", "sm_120"
MADE_UP = "odd spans", "table less a zero"  # schemes that no reader gives. Their kernels spill.
SIMPLE_OPS = {name for name, op in OPS.items() if not op.is_composite}


@pytest.fixture(scope="module")
def program():
    """A dense layer, which has every shape of the model, one of experts, DFlash, and the other ops."""
    experts = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "mlp_only_layers": [0],
    }
    config = transformers.Qwen3MoeConfig(num_hidden_layers=2, **LAYER, **experts)
    source = load_source(stand_in(transformers.Qwen3MoeForCausalLM, config))
    shared = SharedWork()

    def build(drafter, fusion):
        options = {"weights": "bf16", "draft_weights": "bf16", "context": 32768, "max_draft_tokens": 2}
        return build_program(source, drafter, Settings(device="cuda", fusion=fusion, **options), shared)

    block = {
        "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0, 0, 0, 0, 1]},
        "num_hidden_layers": 1,
    }
    drafter_config = Config("dflash", LAYER | block)
    drafter = with_stand_ins(skeleton(reader_for(drafter_config), drafter_config, ()))
    graph = build(drafter, "looped").entries["loop"]
    rests = {each: with_other_ops(build, drafter, graph, each == "triton") for each in ("triton", "tvm")}
    return {backend: Program({"round": graph, "rest": rest}, {}) for backend, rest in rests.items()}


def with_other_ops(build, drafter, graph, quantized):
    rest = build(Ngram(), "separate").entries["draft"]
    results, named, table = outputs(rest), inputs(rest), WeightTable()
    with rest.inserting_before(rest.output_node()):
        rows, history = add_input(rest, "rows", type_of(inputs(graph)["rows"])), results["history"]
        for span in (Span("unread", 1), Span("accepted", -1, 2)):
            tables = results["outcome"], rows, history, named["page_table"]
            results["outcome"], chains, _ = call(rest, ops.chain_rows, *tables, span, 304)
        x, ids = (
            add_input(rest, "x", type_of(rows).floats(4096)),
            call(rest, ops.read_history, history, rows, named["page_table"], 0),
        )
        results["a"] = call(rest, ops.shifted_rows, chains, -1)
        results["b"] = call(rest, ops.spread, call(rest, ops.slice_columns, x, 3, 1), ids, 151936)
        zeros = table.add(drafter.norm.weight[None].float())
        results["c"] = call(rest, ops.take_rows_or, x, ids, add_weight(rest, zeros))
        half = add_weight(rest, table.add(drafter.fc.weight[:64, :4096], dtype="float16"))
        results["d"] = call(rest, ops.linear, x, [half], ("operand", 0), [])
        full = add_weight(rest, table.add(drafter.fc.weight[:, :4096]))
        for dtype in ["int4"] * quantized:
            few = add_weight(rest, table.add(drafter.fc.weight[:, :4096], dtype=dtype))
            results[dtype] = call(
                rest, ops.linear, call(rest, ops.lookup, few, ids, 0), [few], ("operand", 0), []
            )
        chosen = call(rest, ops.convert, call(rest, ops.take_columns, x, ids), "int32")
        results["routed"] = call(rest, ops.put_columns, x, chosen, call(rest, ops.convert, ids, "float32"))
        steps = ("id", 0), ("number", 23_456_789_012_345), ("mul", 0, 1), ("lt", 2, 0), ("remainder", 2, 1)
        results["hashed"] = call(rest, ops.hash_ids, ids, steps, (3, 4))
        results["f"] = call(rest, ops.concat, [x, x])
        results["e"] = call(rest, ops.linear, x, [full], ("operand", 0), [])
        if quantized:
            results |= recurrent_layers(rest, x, rows, table)
    rest.output_node().args = (results,)
    return rest


def recurrent_layers(graph, x, rows, table):
    """At the sizes of Qwen3.5, Kimi Linear, Nemotron-H and Mamba."""
    slots, results = Signature(1, 1, 1).input(graph, "slot_table"), {}

    def add(op, width, logged, *arguments):
        names = [f"{each}{len(results)}" for each in ("out", "state", "log")]
        sizes = width, 15 * log_offsets(type_of(each).width for each in logged if each)[-1]
        held = (add_input(graph, name, slotted(size)) for name, size in zip(names[1:], sizes, strict=True))
        results.update(zip(names, call(graph, op, *held, *arguments), strict=True))

    add(ops.convolve, 3 * 4096, [x], x, add_weight(graph, table.add(torch.ones(4, 4096))), rows, slots, 1)
    for spec, decays, has_rates in (
        (Recurrence(32, 16, 128, 128), 32, True),
        (Recurrence(32, 32, 128, 128), 4096, True),
        (Recurrence(64, 8, 128, 64), 64, False),
        (Recurrence(1, 1, 16, 4096), 4096, False),
    ):
        widths = spec.key_heads * spec.key_width, 4096, decays, spec.heads * has_rates
        logged = [call(graph, ops.slice_columns, x, 0, width) if width else None for width in widths]
        exponents = add_weight(graph, table.add(torch.ones(16, 4096))) if spec.heads == 1 else None
        add(ops.scan, spec.state_width, logged, logged[0], *logged, exponents, rows, slots, spec)
    return results


def test_every_op_has_a_triton_kernel():
    import specc.codegen.triton.writers  # noqa: F401

    assert WRITERS.keys() == SIMPLE_OPS | {"merged", "plan_attention"}


def spilling(plan, folder):
    return {name for name, kernel in plan.kernels.items() if spills(folder / kernel.file)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "architecture", "tuning"),
    [
        ("triton", "sm_90", "conservative"),
        ("tvm", "sm_90", None),
        pytest.param("triton", "sm_90", "aggressive", marks=beyond_ci),
        *(pytest.param("triton", x, y, marks=beyond_ci) for x in OTHER_GPUS for y in TUNINGS),
    ],
)
def test_kernels_fit_shared_memory_and_registers(program, backend, architecture, tuning, tmp_path):
    if backend == "tvm" and not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    plan = (
        toolchain(Settings(device="cuda", backend=backend, arch=architecture, tuning=tuning))
        .lower(program[backend], tmp_path, WeightFile())
        .plan
    )
    kinds = {re.sub(r"(_\d+)+$", "", name) for name in plan.kernels}
    absent = {"rope", "logprobs"} if backend == "triton" else {"convolve", "scan"}
    assert kinds >= SIMPLE_OPS - absent - {"append_candidates"}
    assert max(kernel.shared for kernel in plan.kernels.values()) <= ARCHITECTURES[architecture]
    hot = [name for name in plan.kernels if re.match("linear|routed_linear|attention|scan|convolve", name)]
    spilled = spilling(plan, tmp_path)
    assert not (spilled if backend == "triton" else spilled.intersection(hot))
    if backend == "triton":
        for name in [each for each in hot if each.startswith("linear")][:4]:
            command = [CUOBJDUMP, "-sass", tmp_path / f"{name}.cubin"]
            code = subprocess.run(command, capture_output=True, text=True, cwd=CUOBJDUMP.parent).stdout
            assert re.search(r"\bHG?MMA\.\S+\.F32\.BF16", code)
        needed = {each.cuda for each in plan.kernels.values()}
        assert needed == {12000} or architecture in ("sm_100", "sm_120")


def assert_no_spills(graph, architecture, folder):
    lower = toolchain(
        Settings(device="cuda", arch=architecture)
    ).lower  # which refuses too much shared memory
    assert not spilling(lower(Program({"main": graph}, {}), folder, WeightFile()).plan, folder)


def rows_input(g, name, width, dtype="float32"):
    return add_input(g.graph, name, Type("rows", 2048, width, dtype))


@beyond_ci
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_90", *OTHER_GPUS])
@pytest.mark.parametrize("name", [each for each in SCHEMES if each not in MADE_UP])
def test_a_scheme_s_gate_experts_and_lookup_do_not_spill(name, architecture, tmp_path):
    g, (first, second) = Builder(), map(operand, range(2))
    ids, values = rows_input(g, "ids", 4, "int32"), torch.zeros(()).expand(12288, 4096)
    weight = add_weight(g.graph, Weight("weight", (values,), SCHEMES[name].name))
    x = g(ops.pointwise, first, [g(ops.lookup, weight, ids, 0)])
    gated = g(ops.linear, x, [weight] * 2, ("mul", ("mul", ("sigmoid", first), first), second), [])
    graph = g.finish(gated=gated, routed=g(ops.routed_linear, x, weight, ids, 768))
    assert_no_spills(graph, architecture, tmp_path)


# With their query heads. They are as in gpt-oss, Qwen3.5, DeepSeek with and without its latent, and Llama 4.
ATTENTIONS = {
    "sinks": (64, Attention(KvHeads(8, 64, 64), 0.1, Reach(128), sinks=True)),
    "wide heads": (24, Attention(KvHeads(4, 256, 256), 0.1)),
    "latent": (128, Attention(KvHeads(1, 576, 512, values_in_keys=True), 0.1)),
    "narrow values": (16, Attention(KvHeads(16, 192, 128), 0.1)),
    "chunks and slopes": (40, Attention(KvHeads(8, 128, 128), 0.1, Reach(chunk=8192), alibi=True)),
}


@beyond_ci
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_90", *OTHER_GPUS])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_a_kind_of_attention_does_not_spill(name, architecture, tmp_path):
    g, (count, spec) = Builder(), ATTENTIONS[name]
    heads, tables = (
        spec.heads,
        (rows_input(g, "rows", 4, "int32"), g.input("pages", 1024, "int32", "sequences")),
    )
    keys = rows_input(g, "keys", heads.count * heads.key_width)
    queries = rows_input(g, "queries", count * heads.key_width)
    values = None if heads.values_in_keys else rows_input(g, "values", heads.count * heads.value_width)
    cache = add_input(g.graph, "cache", paged(heads.slot_width, "bfloat16"))
    cache = g(ops.write_cache, cache, keys, values, *tables, heads)
    per_head = [g.weight(torch.ones(1, count))] * (spec.sinks + spec.alibi)
    graph = g.finish(cache=cache, out=g(ops.attention, queries, cache, *tables, spec, per_head))
    assert_no_spills(graph, architecture, tmp_path)
