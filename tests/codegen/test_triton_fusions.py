"""What Triton's back end fuses, against the ops that it replaces; and the same bits from every tile."""

import numpy as np
import pytest
import torch
from graphs import Builder, Runner, assert_agree
from tiers import in_tiers

from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import operand
from specc.ir.graph import add_input
from specc.ir.limits import BatchLimits
from specc.ir.ops.round.drafting import Span
from specc.ir.signature import Signature
from specc.ir.types import Type, paged
from specc.runtime.artifact.tables import Outcome, Sampling, SequenceField

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
X, Y = map(operand, range(2))


@pytest.fixture(autouse=True)
def tuning(request, gpu, monkeypatch):
    monkeypatch.setattr("specc.codegen.triton.tiles.DEFAULT_TUNING", getattr(request, "param", "aggressive"))


def kinds(graph):
    plan = Runner(graph, "triton").plan
    return [each.kernel.rsplit("_", 2)[0] for each in plan.entries["main"] if each.rows[0] == 1]


def normed_between_matmuls(dtype, epilogue=("mul", Y, X), rows=40, width=75):
    torch.manual_seed(0)
    g = Builder()
    x = add_input(g.graph, "x", Type("rows", rows, width))
    h = g(
        ops.linear,
        x,
        [g.weight(torch.randn(75, width) / width**0.5, dtype) for _ in range(2)],
        ("add", X, Y),
        [],
    )
    normed = g(ops.norm, h, 75, 1e-3, False, epilogue, [g.weight(torch.randn(1, 75))])
    gate = [g.weight(torch.randn(140, 75) / 9, dtype) for _ in range(2)]
    return g.finish(h=h, out=g(ops.linear, normed, gate, ("mul", ("sigmoid", X), Y), []))


@pytest.mark.parametrize(
    ("dtype", "epilogue", "is_folded"),
    [
        ("float32", ("mul", X, ("add", Y, 1.0)), True),
        ("bfloat16", ("mul", Y, X), True),
        ("float16", ("mul", Y, X), False),
        ("float32", ("add", X, Y), False),
        ("float32", ("mul", X, ("mul", X, Y)), False),
    ],
)
def test_a_norm_between_matmuls_has_no_launch(dtype, epilogue, is_folded):
    graph, generator = normed_between_matmuls(dtype, epilogue), np.random.default_rng(0)
    assert kinds(graph) == (["linear"] * 2 if is_folded else ["linear", "norm", "linear"])
    batches = ({"x": generator.normal(size=(rows, 75))} for rows in (1, 40))
    assert_agree(graph, "triton", batches, 2e-5 if dtype == "float32" else 5e-2)


@pytest.mark.parametrize("tuning", ["conservative"], indirect=True)
def test_by_default_only_what_has_been_timed_is_fused():
    assert kinds(normed_between_matmuls("bfloat16")) == ["linear", "norm", "linear"]
    assert kinds(attending("float32", 48))[1:-2] == ["norm", "rope", "norm", "write_cache"]


@pytest.mark.parametrize("tuning", in_tiers(["conservative", "aggressive"]), indirect=True)
@pytest.mark.parametrize("dtype", in_tiers(["bfloat16", "float32", "int4", "fp8"], ["bfloat16"], []))
def test_every_tile_of_a_matmul_gives_the_same_bits(dtype):
    """1,100 columns are summed in parts, of which the last is short."""
    run, x = (
        Runner(normed_between_matmuls(dtype, rows=300, width=1100), "triton"),
        np.random.default_rng(0).normal(size=(300, 1100)),
    )
    whole = run(x=x)
    assert np.isfinite(whole["out"]).all()
    for rows in (1, 16, 30, 60, 100, 200):
        part = run(x=x[-rows:])
        assert all(np.array_equal(part[name], whole[name][-rows:]) for name in ("h", "out")), rows


def attending(dtype, size, window=0, pages=4, capacity=40):
    torch.manual_seed(0)
    g = Builder()
    rows, page_table = (
        add_input(g.graph, "rows", Type("rows", capacity, 4, "int32")),
        g.input("page_table", pages, "int32", "sequences"),
    )
    x, cos, sin = (
        add_input(g.graph, name, Type("rows", capacity, width))
        for name, width in (("x", 5 * size), ("cos", size), ("sin", size))
    )

    def rotated(start, width, centred):
        heads = g(ops.slice_columns, x, start, width)
        return g(
            ops.rope,
            g(ops.norm, heads, size, 1e-3, centred, ("mul", X, Y), [g.weight(torch.rand(1, width))]),
            cos,
            sin,
        )

    queries, keys, values = (
        rotated(0, 3 * size, False),
        rotated(3 * size, size, True),
        g(ops.slice_columns, x, 4 * size, size),
    )
    cache = g(
        ops.write_cache,
        add_input(g.graph, "cache", paged(2 * size, dtype)),
        keys,
        values,
        rows,
        page_table,
        heads := KvHeads(1, size, size),
    )
    return g.finish(
        cache=cache,
        out=g(ops.attention, queries, cache, rows, page_table, Attention(heads, 0.3, Reach(window))),
    )


def chain(start, count, sequence=0, first=0):
    return [[sequence, start + i, start + i, first + i - 1 if i else -1] for i in range(count)]


def test_queries_and_keys_are_normed_rotated_and_cached_in_one_launch():
    graph, generator = attending("float32", 48), np.random.default_rng(0)
    assert kinds(graph) == ["plan_attention", "merged", "attention", "attention"]
    batches = (
        {"rows": chain(start, 40), "page_table": [[2, 0, 3, 1]]}
        | {name: generator.normal(size=(40, width)) for name, width in (("x", 240), ("cos", 48), ("sin", 48))}
        for start in (0, 40, 80)
    )
    assert_agree(graph, "triton", batches)


@pytest.mark.parametrize("window", in_tiers([200, 0]))
def test_attention_gives_the_same_bits_whether_or_not_its_parts_have_blocks(window, monkeypatch):
    """The text has more chunks than there are parts. A tree's branch crosses from one chunk into the next."""
    monkeypatch.setattr("specc.codegen.triton.tiles.BLOCKS_TO_FILL_A_GPU", 4)
    graph, generator = attending("bfloat16", 128, window, pages=36, capacity=70), np.random.default_rng(0)
    cached = torch.randn(36, 32 * 256).bfloat16().view(torch.int16).numpy()
    tables = {"page_table": [generator.permutation(36)], "cache": cached}
    vectors = {
        name: generator.normal(size=(70, width)) for name, width in (("x", 640), ("cos", 128), ("sin", 128))
    }

    def batch(rows, taken):
        return tables | {"rows": rows} | {name: each[taken] for name, each in vectors.items()}

    run, long = Runner(graph, "triton", pages=36), batch(chain(1086, 60), slice(60))
    whole = run(**long)["out"]
    np.testing.assert_allclose(whole, Runner(graph, pages=36)(**long)["out"], atol=3e-2)
    assert np.array_equal(run(**batch(chain(1086, 4), slice(4)))["out"], whole[:4])
    tree = [[0, 1086, 1086, -1], [0, 1087, 1087, 0], [0, 1087, 1088, 0], [0, 1088, 1089, 2]]
    assert np.array_equal(run(**batch(tree, [0, 69, 1, 2]))["out"][[0, 2, 3]], whole[:3])


@pytest.mark.parametrize("is_reduced", in_tiers([True, False]))
def test_a_block_s_slots_are_sampled_in_one_launch(is_reduced):
    g, generator, signature = Builder(), np.random.default_rng(0), Signature(20, 40, 3, BatchLimits(4, 64))
    history, pages, sampling = signature.inputs(g.graph, "history", "page_table", "sampling")
    outcome = add_input(g.graph, "outcome", signature.types()["sequences"].integers(len(Outcome)))
    verified = signature.input(g.graph, "rows")
    outcome, slots, _ = g(ops.chain_rows, outcome, verified, history, pages, Span("anchor", drafts=2), 8)
    logits = g(ops.lookup, g.weight(torch.randn(20, 20 if is_reduced else 40)), slots, 1)
    pool, ids = g(ops.no_candidates, outcome, 2), g.weight(torch.arange(0, 40, 2).int()[None], "int32")
    for step in range(2):
        history, rows = g(ops.step_rows, history, outcome, *pool, pages, sampling, step, 2)
        scores = g(ops.take_rows, logits, g(ops.find_rows, rows, slots, 0))
        scores = g(ops.spread, scores, ids, 40) if is_reduced else scores
        tokens, chances = g(ops.pick, scores, rows, history, *signature.pick_inputs(g.graph), None, None)
        outcome, *pool = g(
            ops.append_candidates, outcome, *pool, rows, tokens, chances, chances, sampling, step, False
        )
    graph = g.finish(history=history, outcome=outcome, candidates=pool[0], chances=pool[1])
    assert kinds(graph)[3:] == [
        "step_rows",
        *["spread"] * is_reduced,
        "pick",
        "merged",
        "step_rows",
        "merged",
    ]

    fields, options = np.zeros((4, len(SequenceField)), np.int32), np.ones((4, len(Sampling)))
    fields[:, SequenceField.TREE_SIZE], options[:, [Sampling.MIN_P, Sampling.MIN_SURVIVAL]] = 3, 0
    (
        options[:2, [Sampling.FREQUENCY_PENALTY, Sampling.PRESENCE_PENALTY]],
        options[::2, Sampling.TEMPERATURE],
    ) = 0, 0
    tables = {
        "sequences": fields,
        "sampling": options,
        "page_table": [[i] for i in range(4)],
        "rows": [[0] * 4],
    }
    tables |= {"outcome": [[1, 5 + i, 0, 2, 0, 0, 0] for i in range(4)]}
    assert_agree(
        graph, "triton", [tables | {"history": generator.integers(40, size=(4, 32), dtype=np.int32)}]
    )


@pytest.mark.slow
def test_sampling_over_a_vocabulary_of_several_blocks():
    """Many of the best scores share a lane, so that the lanes' best do not settle the threshold."""
    vocabulary, generator = 9000, np.random.default_rng(0)
    g, signature = Builder(), Signature(24, vocabulary, 1, BatchLimits(6, 64))
    rows, history = signature.inputs(g.graph, "rows", "history")
    logits = add_input(g.graph, "logits", signature.types()["rows"].floats(vocabulary))
    tokens, chances = g(ops.pick, logits, rows, history, *signature.pick_inputs(g.graph), None, None)
    values, ids = g(ops.top_k, logits, 7)
    scores = generator.normal(size=(6, vocabulary))
    scores[:, [5, 4101, 8197, 77, 4173]] += 6
    fields, options = np.zeros((6, len(SequenceField)), np.int32), np.zeros((6, len(Sampling)))
    fields[:, SequenceField.TREE_SIZE], fields[:, SequenceField.TOP_K] = 3, [0, 2, 4, 300, 0, 50]
    options[:, :4] = [[1, top_p, 0, 1] for top_p in (0.9, 1, 1, 1, 0.1, 0.5)]
    batch = {
        "logits": scores,
        "rows": [[i, 3, 3, -1] for i in range(6)],
        "sequences": fields,
        "sampling": options,
    }
    batch["page_table"] = [[0]] * 6
    assert_agree(g.finish(tokens=tokens, chances=chances, values=values, ids=ids), "triton", [batch])
