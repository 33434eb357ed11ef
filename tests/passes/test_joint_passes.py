"""The passes that see both models or the whole round, each with a twin in which it must not fire."""

import pytest
import torch
from graphs import Builder, apply, op_names

from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import add_input, arguments, calls, type_of, weight_of
from specc.ir.signature import Signature
from specc.ir.weights import WeightTable
from specc.passes.driver import Driver
from specc.passes.observers.number_check import NumberCheck
from specc.passes.round.fold_mask_rows import fold_mask_rows
from specc.passes.round.fuse_picks import fuse_head_and_pick, pick_among_few
from specc.passes.round.gather_taps import gather_taps, merge_norms
from specc.passes.round.share_weights import share_weights

A, B = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))
X, Y = operand(0), operand(1)


@pytest.mark.parametrize(
    ("epsilon", "left"), [(1e-5, ["concat", "norm"]), (1e-3, ["norm", "norm", "concat"])]
)
def test_norms_merge_only_if_they_are_alike(epsilon, left):
    g = Builder()
    parts = [
        g(ops.norm, g.input(name, 8), 8, each, False, ("mul", X, Y), [g.weight(gain[:1])])
        for name, each, gain in (("a", 1e-5, A), ("b", epsilon, B))
    ]
    assert apply([merge_norms], g.finish(y=g(ops.concat, parts)), Driver(g.weights)) == left


@pytest.mark.parametrize("second", ["first", "other"])
def test_taps_are_gathered_at_once_only_if_their_rows_are_the_same(second):
    g = Builder()
    parts = [
        g(ops.take_rows, g.input(name, 8), g.input(rows, 1, "int32", "chosen"))
        for name, rows in (("a", "first"), ("b", second))
    ]
    left = apply([gather_taps], g.finish(y=g(ops.concat, parts)), Driver(g.weights))
    assert left == (["gather_rows"] if second == "first" else ["take_rows", "take_rows", "concat"])


@pytest.mark.parametrize("reads_another_value", [False, True])
def test_mask_rows_are_folded_unless_their_value_varies(reads_another_value):
    g = Builder()
    places = g(ops.find_rows, g.input("wanted", 4, "int32", "wide"), g.input("among", 4, "int32"), 1)
    filled = g(ops.take_rows_or, g.input("x", 8), places, g.weight(B[:1]))
    other = g.input("z", 8, extent="wide") if reads_another_value else g.weight(B[1:2])
    graph = g.finish(y=g(ops.linear, g(ops.pointwise, ("mul", X, Y), [filled, other]), [g.weight(A)], X, []))
    apply([fold_mask_rows], graph, Driver(g.weights))
    assert type_of(calls(graph, ops.linear)[0]).extent == ("wide" if reads_another_value else "rows")


@pytest.mark.parametrize(
    ("own", "is_shared"), [(A.clone(), True), (A + torch.eye(6, 8).flip(0) * 1e-3, False)]
)
def test_only_an_exact_copy_of_a_target_s_weight_is_shared(own, is_shared):
    theirs, g = (target := WeightTable()).add(A, dtype="bfloat16"), Builder()
    g.weights = WeightTable(target)
    graph = g.finish(y=g(ops.linear, g.input("x", 8), [g.weight(own)], X, []))
    Driver(g.weights).run([share_weights], graph)
    assert (weight_of(arguments(calls(graph, ops.linear)[0])[1][0]) is theirs) == is_shared


def picking(extent):
    g, signature = Builder(), Signature(24, 12, 3)
    tables = [*signature.inputs(g.graph, "rows", "history"), *signature.pick_inputs(g.graph)]
    return g, signature, add_input(g.graph, "x", signature.types()[extent].floats(8)), tables


@pytest.mark.parametrize("has_another_reader", [False, True])
def test_head_and_pick_join_unless_the_logits_have_another_reader(has_another_reader):
    g, signature, x, tables = picking("scored")
    logits = g(ops.linear, x, [g.weight(A)], X, [])
    picks, _ = g(ops.pick, logits, *tables, *signature.inputs(g.graph, "scored", "masks"))
    other = {"doubled": g(ops.pointwise, ("mul", X, 2.0), [logits])} if has_another_reader else {}
    graph = Driver(g.weights, [NumberCheck()]).run([fuse_head_and_pick], g.finish(picks=picks, **other))
    assert op_names(graph) == (["linear", "pick", "pointwise"] if has_another_reader else ["head_and_pick"])


@pytest.mark.parametrize("last", [11, 0, 12])
def test_a_pick_searches_few_tokens_only_if_their_ids_rise_within_the_vocabulary(last):
    g, _, x, tables = picking("rows")
    ids = g.weight(torch.tensor([[1, 2, 3, 5, 6, 8, 9, last]]).int(), "int32")
    tokens, chances = g(ops.pick, g(ops.spread, x, ids, 12), *tables, None, None)
    graph = Driver(g.weights, [NumberCheck()]).run([pick_among_few], g.finish(tokens=tokens, chances=chances))
    assert op_names(graph) == (["pick_among"] if last == 11 else ["spread", "pick"])
