"""Each kernel against its op's definition, at awkward sizes, on each instruction set and GPU back end."""

import numpy as np
import pytest
import torch
from graphs import Builder, Runner, assert_agree

from specc.codegen.tvm.isa import ISAS
from specc.ir import formulas, ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import operand
from specc.ir.graph import add_input
from specc.ir.signature import Signature
from specc.ir.types import paged
from specc.runtime.artifact.tables import Outcome, Sampling, SequenceField

X, Y, Z = map(operand, range(3))


def test_matmul_at_every_row_count(isa):
    torch.manual_seed(0)
    g, results = Builder(), {}
    x, residual = g.input("x", 75), g.input("residual", 97)
    # The emulator has no CUDA half type.
    for dtype in ("float32", "bfloat16", "float16")[: 2 if isa == "tvm" else 3]:
        gate, up = (g.weight(torch.randn(97, 75) / 8, dtype) for _ in range(2))
        gated = ("add", ("mul", ("sigmoid", X), Y), Z)
        results[f"gated_{dtype}"] = g(ops.linear, x, [gate, up], gated, [residual])
        results[f"one_{dtype}"] = g(ops.linear, x, [g.weight(torch.randn(1, 75), dtype)], X, [])
        results[f"tied_{dtype}"] = g(ops.lookup, gate, g.input("ids", 1, "int32"), 0)
    long = g(ops.concat, [x] * 15)  # which a GPU splits between blocks
    results["long"] = g(
        ops.linear, long, [g.weight(torch.randn(70, 1125) / 30, "bfloat16")] * 2, ("mul", X, Y), []
    )
    results["mixed"] = g(ops.linear, x, [gate, g.weight(torch.randn(97, 75), "bfloat16")], ("sub", X, Y), [])
    # Inputs that bfloat16 holds exactly, since some kernels round them to it.
    batches = (
        {
            "x": (torch.randint(-99, 99, (rows, 75)) / 32).numpy(),
            "residual": torch.randn(rows, 97).numpy(),
            "ids": torch.randint(-2, 100, (rows, 1)).numpy(),
        }
        for rows in ([*range(1, 27), 40] if isa in ISAS else [1, 16, 17, 40])
    )
    assert_agree(g.finish(**results), isa, batches)


@pytest.mark.parametrize("dtype", ["int8", "int4", "fp8"])
def test_quantized_matmul_lookup_and_experts(isa, dtype):
    if isa == "tvm" or (dtype == "fp8" and isa in ISAS):
        pytest.skip("TVM has no such kernels")
    torch.manual_seed(0)
    g = Builder()
    x, residual, ids = g.input("x", 75), g.input("residual", 97), g.input("ids", 1, "int32")
    gate, up = (g.weight(torch.randn(97, 75) / 8, dtype) for _ in range(2))
    other = g.weight(torch.randn(97, 75) / 8, "int8" if dtype == "int4" else "float16")
    long, experts = (
        g.weight(torch.randn(rows, width) / 30, dtype) for rows, width in ((70, 1125), (192, 75))
    )
    results = {
        "gated": g(ops.linear, x, [gate, up], ("add", ("mul", ("sigmoid", X), Y), Z), [residual]),
        "mixed": g(ops.linear, x, [gate, other], ("sub", X, Y), []),
        "long": g(ops.linear, g(ops.concat, [x] * 15), [long], X, []),
        "routed": g(ops.routed_linear, x, experts, g(ops.top_k, g(ops.slice_columns, x, 1, 3), 2)[1], 45),
        "looked_up": g(ops.lookup, gate, ids, 0),
    }

    def batch(rows):
        """Activations that every kernel holds exactly, so that a wrong code cannot hide in their rounding."""
        values = torch.randint(-127, 128, (rows, 75))
        values[:, ::5] = 127
        tables = {"residual": torch.randn(rows, 97), "ids": torch.randint(-2, 100, (rows, 1))}
        return {name: each.numpy() for name, each in (tables | {"x": values / 128}).items()}

    # Tensor cores round the weights to bfloat16.
    tolerance = 2e-4 if isa in ISAS else 2e-2
    assert_agree(g.finish(**results), isa, map(batch, (1, 2, 16, 17, 33, 40)), tolerance)


def test_elementwise_functions(isa):
    g = Builder()
    x, y = g.input("x", 67), g.input("y", 67)
    results = {name: g(ops.pointwise, (name, X), [x]) for name in formulas.UNARY}
    results |= {name: g(ops.pointwise, (name, X, Y), [x, y]) for name in formulas.BINARY}
    results["where"] = g(ops.pointwise, ("where", ("gt", X, 0.0), Y, 2.0), [x, y])
    generator = np.random.default_rng(0)
    values = (generator.normal(size=(2, 40, 67)) * np.logspace(-4, 1.2, 40)[:, None]).astype(np.float32)
    values[:, 0, :6] = 0, 1, -1, 200, -200, 1e30
    assert_agree(
        g.finish(**results), isa, [{"x": values[0], "y": values[1]}], tolerance=2e-6 if isa in ISAS else 2e-5
    )


def test_norms_rope_reductions_and_column_moves(isa):
    torch.manual_seed(0)
    g = Builder()
    x, angles, chosen = g.input("x", 120), g.input("angles", 40), g.input("chosen", 1, "int32", "chosen")
    gain, view = g.weight(torch.randn(1, 120)), g(ops.slice_columns, x, 16, 40)
    results = {
        f"norm_{group}_{centred}": g(ops.norm, x, group, 1e-3, centred, ("mul", X, Y), [gain])
        for group, centred in ((120, False), (120, True), (8, False), (24, True))
    }
    results |= {kind: g(ops.reduce, x, kind, 20) for kind in ("sum", "mean", "amax")}
    results |= {
        "rope": g(ops.rope, x, angles, view),
        "joined": g(ops.concat, [g(ops.slice_columns, x, 3, 21), view, x]),
        "gathered": g(ops.gather_columns, x, g.weight(torch.randint(120, (1, 33)).int(), "int32")),
        "taken": g(ops.take_rows, view, chosen),
        "taken_together": g(ops.gather_rows, [view, x], chosen, None),
        "looked_up": g(ops.lookup, g.weight(torch.randn(3, 19), "bfloat16"), chosen, 0),
    }
    batches = (
        {
            "x": torch.randn(rows, 120).numpy(),
            "angles": torch.randn(rows, 40).numpy(),
            "chosen": [[rows - 1], [0]],
        }
        for rows in (1, 2, 7)
    )
    assert_agree(g.finish(**results), isa, batches)


@pytest.mark.parametrize(
    ("heads", "group", "dtype"),
    [
        (KvHeads(2, 10, 10), 3, "float32"),
        (KvHeads(1, 64, 64), 9, "bfloat16"),
        (KvHeads(2, 24, 10), 1, "float32"),
    ],
)
def test_attention_over_chains_trees_and_windows(isa, heads, group, dtype):
    if isa == "triton" and heads.key_width != heads.value_width:
        pytest.skip("refused")
    g, generator = Builder(), np.random.default_rng(0)
    rows, pages = g.input("rows", 4, "int32"), g.input("page_table", 2, "int32", "sequences")
    widths = {
        "q": heads.count * heads.key_width * group,
        "k": heads.count * heads.key_width,
        "v": heads.count * heads.value_width,
    }
    queries, keys, values = (g.input(*each) for each in widths.items())
    cache = add_input(g.graph, "cache", paged(widths["k"] + widths["v"], dtype))
    cache = g(ops.write_cache, cache, keys, values, rows, pages, heads)
    chains, lanes = g.input("chains", 4, "int32"), g.input("lanes", 4, "int32")
    results = {
        name: g(ops.attention, queries, cache, table, pages, Attention(heads, 0.3, reach, softcap))
        for name, table, reach, softcap in (
            ("full", rows, Reach(), 0.0),
            ("capped", rows, Reach(3), 2.0),
            ("both_ways", chains, Reach(6, causal=False), 0.0),
            ("siblings", lanes, Reach(9), 0.0),
            ("anchored", chains, Reach(6, anchored=True), 0.0),
        )
    }

    def batch(*blocks):
        table, straight = [], []
        for sequence, start, parents in blocks:
            first = len(table)
            for i, parent in enumerate(parents):
                position = start if parent < 0 else table[first + parent][1] + 1
                table.append([sequence, position, start + i, -1 if parent < 0 else first + parent])
                straight.append([sequence, start + i, start + i, first + i - 1 if i else -1])
        vectors = {name: generator.normal(size=(len(table), width)) for name, width in widths.items()}
        starts = {sequence: start for sequence, start, _ in blocks}
        lanes = [[sequence, starts[sequence], slot, -1] for sequence, _, slot, _ in table]
        return {"rows": table, "lanes": lanes, "chains": straight, "page_table": [[3, 0], [1, 2]], **vectors}

    tree = [-1, 0, 0, 1, 2, 2, 5, 3, 6, 8]
    batches = [batch((0, 0, range(-1, 28)), (1, 0, [-1])), batch((1, 1, range(-1, 2)), (0, 29, tree))]
    # Tensor cores round the queries and the weights too.
    tolerance = 3e-2 if (isa, dtype) == ("triton", "bfloat16") else 2e-5
    assert_agree(g.finish(cache=cache, **results), isa, batches, tolerance)


def test_picks_with_random_options(isa):
    vocabulary, generator = 77, np.random.default_rng(0)
    g, signature = Builder(), Signature(24, vocabulary, 3)
    rows, history, scored, masks, sequences = signature.inputs(
        g.graph, "rows", "history", "scored", "masks", "sequences"
    )
    logits = add_input(g.graph, "logits", signature.types()["scored"].floats(vocabulary))
    common = (logits, rows, history, *signature.pick_inputs(g.graph))
    picks, _ = g(ops.pick, *common, scored, masks)
    drafts, confidences = g(ops.pick, *common, None, None)
    values, ids = g(ops.logprobs, logits, picks, scored, rows, sequences)
    _, joined = g(
        ops.head_and_pick, logits, [g.weight(torch.eye(vocabulary))], X, [], *common[1:], scored, masks
    )
    kept = g.weight(torch.arange(1, 70, 2).int()[None], "int32")
    few, chances = g(
        ops.pick_among, g(ops.slice_columns, logits, 16, 35), kept, vocabulary, *common[1:], None, None
    )

    def batch():
        fields, options = np.zeros((16, len(SequenceField)), np.int32), np.zeros((16, len(Sampling)))
        fields[:, SequenceField.SEED_LOW : SequenceField.CHOICE + 1] = generator.integers(
            -(2**31), 2**31, (16, 3)
        )
        for table, column, choices in (
            (fields, SequenceField.PROMPT_LENGTH, [1, 9]),
            (fields, SequenceField.MIN_LENGTH, [0, 30]),
            (fields, SequenceField.END_COUNT, [0, 20]),
            (fields, SequenceField.BIAS_COUNT, [0, 9]),
            (fields, SequenceField.TOP_K, [0, 0, 1, 5, 40]),
            (fields, SequenceField.TOP_LOGPROBS, [20]),
            (fields, SequenceField.TREE_SIZE, [0, 3]),
            (options, Sampling.TEMPERATURE, [0, 0.1, 1, 3]),
            (options, Sampling.TOP_P, [1, 1, 0.93, 0.37, 1e-9]),
            (options, Sampling.MIN_P, [0, 0, 0.11, 1]),
            (options, Sampling.REPETITION_PENALTY, [1, 2]),
            (options, Sampling.FREQUENCY_PENALTY, [0, 0.5]),
            (options, Sampling.PRESENCE_PENALTY, [0, -1]),
        ):
            table[:, column] = generator.choice(choices, 16)
        fields[:6:2], options[:6:2] = 0, [0, 1, 0, 1] + [0] * (len(Sampling) - 4)  # plainly greedy
        fields[:6:2, SequenceField.TOP_LOGPROBS], fields[0, SequenceField.TREE_SIZE] = -1, 3
        return {
            "logits": generator.integers(-12, 12, (16, vocabulary)) / 4,  # with many ties
            "rows": [[i, i + 2, i + 2, -1] for i in range(16)],
            "scored": [[i, i % 2] for i in range(16)],
            "asked": [[i] for i in range(5, 16)],
            "masks": generator.integers(-(2**31), 2**31, (16, 3)),
            "history": generator.integers(vocabulary + 5, size=(4, 32), dtype=np.int32),
            "page_table": generator.integers(4, size=(16, 1)),
            "sequences": fields,
            "sampling": options,
            "bias_ids": generator.integers(vocabulary + 5, size=(16, 1024)),
            "bias_values": generator.integers(-8, 8, (16, 1024)) / 2,
            "end_ids": generator.integers(vocabulary + 5, size=(16, 32)),
        }

    # Those that ask for no log-probabilities are left unwritten.
    asked = g.input("asked", 1, "int32", "asked")
    values, ids = (g(ops.take_rows, each, asked) for each in (values, ids))
    results = {"joined": joined, "few": few, "chances": chances, "values": values, "ids": ids}
    graph = g.finish(picks=picks, drafts=drafts, confidences=confidences, **results)
    assert_agree(graph, isa, (batch() for _ in range(25 if isa in ISAS else 3)))


def test_steps_and_trees(isa):
    g, generator, count = Builder(), np.random.default_rng(0), 8
    signature, outcome = (
        Signature(50, 5, 6),
        add_input(g.graph, "outcome", Signature(50, 5, 6).types()["sequences"].integers(len(Outcome))),
    )
    history, pages, sequences, sampling = signature.inputs(
        g.graph, "history", "page_table", "sequences", "sampling"
    )
    pool, results = g(ops.no_candidates, outcome, 3), {}
    odds = g.weight(torch.tensor(generator.dirichlet([0.6] * 5, 5)).float())
    for step in range(3):
        history, results[f"rows{step}"] = _, rows = g(
            ops.step_rows, history, outcome, *pool, pages, sampling, step, 3
        )
        newest = g(ops.read_history, history, rows, pages, 0)
        stated, listed = g(ops.top_k, g(ops.lookup, odds, newest, 0), 4)
        outcome, *pool = g(
            ops.append_candidates, outcome, *pool, rows, listed, stated, stated, sampling, step, True
        )
    tree = g(ops.grow_tree, outcome, *pool, history, pages, sequences, sampling, 6)
    results |= zip(("after", "drafts", "draft_parents", "confidences", "origins"), tree, strict=True)

    def batch():
        fields, options = (
            np.zeros((count, len(SequenceField)), np.int32),
            generator.uniform(0.3, 2, (count, len(Sampling))),
        )
        fields[:, SequenceField.TREE_SIZE] = generator.choice([0, 2, 6, 6], count)
        options[:, Sampling.MIN_SURVIVAL] = generator.choice([0, 0.1, 0.3], count)
        ends = np.zeros((count, len(Outcome)), np.int32)
        for column, choices in (
            (Outcome.COUNT, [0, 1, 1, 2]),
            (Outcome.DRAFT_STEPS, [-1, 0, 1, 3, 3, 3]),
            (Outcome.ANCHOR, range(26)),
        ):
            ends[:, column] = generator.choice(choices, count)
        tables = {
            "outcome": ends,
            "sequences": fields,
            "sampling": options,
            "page_table": [[i, 0] for i in range(count)],
        }
        return tables | {
            "history": generator.integers(generator.integers(2, 6), size=(count, 32), dtype=np.int32)
        }

    assert_agree(
        g.finish(history=history, **results),
        isa,
        (batch() for _ in range(40 if isa in ISAS else 3)),
        pages=count,
    )


def test_history_matches(isa):
    g, generator = Builder(), np.random.default_rng(0)
    inputs = Signature(60, 3, 1).inputs(g.graph, "history", "rows", "page_table")
    tokens, confidences = g(ops.match_history, *inputs)
    batches = (
        {
            "history": generator.integers(kinds, size=(4, 32), dtype=np.int32),
            "rows": [[0, i, i, -1] for i in range(60)],
            "page_table": [[2, 1]],
        }
        for kinds in (1, 2, 5, 50)
    )
    assert_agree(g.finish(tokens=tokens, confidences=confidences), isa, batches)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_routing_uses_only_the_experts_that_are_chosen(isa, dtype):
    g, generator = Builder(), np.random.default_rng(0)
    experts = torch.randn(7, 64, 21, generator=torch.Generator().manual_seed(0))
    experts[5:] = torch.nan
    values, ids = g(ops.top_k, g.input("scores", 5), 3)
    table = g.weight(experts.flatten(0, 1), dtype)
    results = {
        name: g(ops.routed_linear, g.input(name[0], width), table, ids, 45)
        for name, width in (("one", 21), ("each", 63))
    }
    graph = g.finish(values=values, ids=ids, spread=g(ops.spread, values, ids, 4), **results)
    kernels, definitions = Runner(graph, isa, threads=3), Runner(graph)
    for rows in (1, 2, 40):
        inputs = {
            "scores": generator.integers(3, size=(rows, 5)),
            "o": generator.integers(-9, 9, (rows, 21)) / 4,
        }
        inputs["e"] = generator.integers(-9, 9, (rows, 63)) / 4
        found, expected = kernels(**inputs), definitions(**inputs)
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, atol=1e-5, equal_nan=False)
