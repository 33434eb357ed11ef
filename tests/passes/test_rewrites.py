"""Each pass on the smallest graph, and a twin in which it must not fire."""

import numpy as np
import pytest
import torch
from decoders import Decoder
from graphs import Builder, Runner, apply, op_names
from kit import tiny, tokens
from tiers import in_tiers
from torch import nn

from specc.compiler.phases.round import _tapped
from specc.compiler.phases.target import rewrite_target
from specc.frontend.capture import capture_function, capture_model
from specc.frontend.incremental import Site, make_incremental
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.formulas import operand
from specc.ir.graph import add_input, inputs, verify
from specc.ir.signature import Signature
from specc.ir.types import Type, paged
from specc.passes.driver import Driver
from specc.passes.model.fold_epilogues import fold_into_linear, fold_into_norm
from specc.passes.model.fuse_pointwise import fuse_pointwise
from specc.passes.model.merge_projections import merge_projections
from specc.passes.model.raise_norm import raise_norm
from specc.passes.model.raise_rope import raise_rope
from specc.passes.model.select_rows_early import select_rows_early
from specc.passes.model.share_duplicates import share_duplicates
from specc.passes.round.fuse_round import STRATEGIES
from specc.passes.rules import MODEL, PLAIN, VERIFY, graph_pass

A, B = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
X = operand(0)
PIPELINE = STRATEGIES["fused"].pipeline
MODEL_PASSES, STAGE_PASSES = PIPELINE.on(MODEL), PIPELINE.on(VERIFY) + PIPELINE.on(PLAIN)


def rewritten(function, *passes):
    examples = {"positions": torch.arange(5)[None], "x": torch.zeros(1, 5, 8)}
    driver, signature = Driver(), Signature(16, 8, 1)
    site = Site("target", signature, 16, driver.weights, "float32")
    exported, _ = capture_function(nn.Module(), function, examples)
    graph = make_incremental(exported, site, {"x": signature.types()["rows"].floats(8)})
    return apply((share_duplicates, *passes), graph, driver)


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5),
        lambda x: x / ((x * x).sum(-1, keepdim=True) / 8 + 1e-6).sqrt(),
        lambda x: centred(x) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt(),
    ],
)
def test_a_norm_is_raised_in_any_spelling(spelling):
    assert rewritten(lambda positions, x: spelling(x), raise_norm) == ["norm"]


def test_another_scale_is_not_a_norm():
    assert "norm" not in rewritten(
        lambda _, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1), raise_norm
    )


@pytest.mark.parametrize(("sign", "is_raised"), [(-1, True), (1, False)])
def test_rope_is_raised_only_if_it_is_a_rotation(sign, is_raised):
    def rotate(positions, x):
        heads, angles = x.unflatten(-1, (2, 4)), positions[..., None, None] * torch.tensor([1, 0.1, 1, 0.1])
        turned = torch.cat([sign * heads[..., 2:], heads[..., :2]], -1)
        return (heads * angles.cos() + turned * angles.sin()).flatten(2)

    assert ("rope" in rewritten(rotate, raise_rope)) == is_raised


def test_elementwise_ops_fuse_unless_a_value_has_another_reader():
    assert rewritten(lambda _, x: (x * 2).tanh() + x, fuse_pointwise) == ["pointwise"]
    assert rewritten(lambda _, x: ((y := x * 2).tanh(), y), fuse_pointwise) == ["pointwise"] * 2


def test_a_gate_folds_into_one_matmul_unless_a_product_has_another_reader():
    passes = (fuse_pointwise, fold_into_linear)
    assert rewritten(lambda _, x: (x @ A.T).sigmoid() * (x @ B.T), *passes) == ["linear"]
    assert rewritten(lambda _, x: ((y := x @ A.T).sigmoid(), y), *passes) == ["linear", "pointwise"]


def test_a_gain_folds_into_its_norm_unless_that_has_another_reader():
    assert rewritten(lambda _, x: torch.rms_norm(x, [8]) * A[0], fold_into_norm) == ["norm"]
    assert rewritten(lambda _, x: ((y := torch.rms_norm(x, [8])) * A[0], y), fold_into_norm) == [
        "norm",
        "pointwise",
    ]


def test_projections_merge_only_if_they_read_the_same_value():
    assert rewritten(lambda _, x: (x @ A.T, x @ B.T), merge_projections).count("linear") == 1
    assert rewritten(lambda _, x: (x @ A.T, (x + 1) @ B.T), merge_projections).count("linear") == 2


def test_equal_calls_are_shared_and_others_are_not():
    assert rewritten(lambda _, x: x.tanh() + x.tanh()) == ["pointwise"] * 2
    assert rewritten(lambda _, x: x.tanh() + x.sigmoid()) == ["pointwise"] * 3


@pytest.mark.parametrize("has_another_reader", [False, True])
def test_rows_are_selected_before_a_projection_that_nothing_else_reads(has_another_reader):
    g = Builder()
    full = g(ops.linear, g.input("x", 8), [g.weight(A)], X, [])
    taken = g(ops.take_rows, full, g.input("chosen", 1, "int32", "chosen"))
    graph = g.finish(taken=taken, **{"full": full} if has_another_reader else {})
    expected = ["linear", "take_rows"] if has_another_reader else ["take_rows", "linear"]
    assert apply([select_rows_early], graph, Driver(g.weights)) == expected


def test_a_llama_layer_becomes_ten_calls():
    def count(layers):
        target = rewrite_target(capture_model(Logits(tiny(num_hidden_layers=layers)), "tiny"), 64, "float32")
        return sum(
            name != "slice_columns" for name in op_names(target.driver.run(MODEL_PASSES, target.graph))
        )

    assert count(2) - count(1) == 10


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize("kind", in_tiers(["own", "Qwen3", "GPT2"]))
def test_taps_are_the_residual_stream(kind):
    text, seen = tokens(6), []
    if kind == "own":
        module = Decoder()
        readers = [*module.norms, module.head]
    else:
        module = Logits(tiny(kind))
        body = module.model.base_model
        readers = [*body.h, body.ln_f] if kind == "GPT2" else [*body.layers, body.norm]
    graph = _tapped(rewrite_target(capture_model(module, kind), 30, "float32").graph, (0, 1, 2))
    for reader in readers:
        reader.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0].detach()))
    module(torch.tensor([text]))
    found = Runner(graph)(tokens=np.c_[text], rows=[[0, i, i, i - 1] for i in range(6)], page_table=[[0]])
    for i in range(3):
        np.testing.assert_allclose(found[f"tap{i}"], seen[i], atol=1e-4)


def test_passes_on_the_target_s_stages_preserve_bits():
    assert STAGE_PASSES and all(each.preserves_bits for each in STAGE_PASSES)


def test_reading_a_superseded_value_is_invalid():
    g = Builder()
    history, pages = (
        add_input(g.graph, "history", paged(1, "int32")),
        g.input("pages", 1, "int32", "sequences"),
    )
    rows = g.input("rows", 4, "int32")
    updated = g(ops.record, history, g.input("tokens", 1, "int32"), rows, pages, 0)
    with pytest.raises(ValueError, match="superseded"):
        verify(g.finish(history=updated, stale=g(ops.read_history, history, rows, pages, 0)))


def test_a_pass_that_breaks_the_graph_is_named():
    @graph_pass(preserves_bits=True)
    def widen(graph, weights):
        inputs(graph)["x"].meta["type"] = Type("rows", 40, 9)
        return 1

    g = Builder()
    with pytest.raises(CompileError, match="the pass widen failed on a graph, after share_duplicates"):
        Driver().run([share_duplicates, widen], g.finish(y=g(ops.pointwise, X, [g.input("x", 8)])))


@pytest.mark.parametrize(
    ("shapes", "extra", "message"),
    [
        ([(6, 5)], 6, "multiplies 4 columns by weights of width"),
        ([(6, 4), (7, 4)], 6, "operands of the widths"),
        ([(6, 4)], 4, "operands of the widths"),
    ],
)
def test_the_verifier_compares_the_widths_of_a_linear(shapes, extra, message):
    g = Builder()
    x, extras = g.input("x", 4), [g.input("extra", extra)]
    weights = [g.weight(torch.randn(shape)) for shape in shapes]
    node = g(ops.linear, x, [g.weight(torch.randn(6, 4))], operand(0), [])
    graph = g.finish(out=node)
    verify(graph)
    node.args = (x, weights, operand(0), extras)
    with pytest.raises(ValueError, match=message):
        verify(graph)
