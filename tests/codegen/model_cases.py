"""Cases for the ops that a model is made of, at awkward sizes."""

import numpy as np
import torch
from case_kit import Case, case, twin

from specc.ir import formulas, ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import operand
from specc.ir.graph import add_input, inputs
from specc.ir.ops.model.hashing import FUNCTIONS
from specc.ir.types import Type, paged

X, Y, Z = map(operand, range(3))


def rows_for(sequences):
    """One sequence decodes. In a batch, some also verify drafts."""
    return sequences + sequences // 4


@case
def elementwise(g, generator):
    x, y = g.input("x", 67), g.input("y", 67)
    results = {name: g(ops.pointwise, (name, X), [x]) for name in formulas.UNARY}
    results |= {name: g(ops.pointwise, (name, X, Y), [x, y]) for name in formulas.BINARY}
    results["where"] = g(ops.pointwise, ("where", ("gt", X, 0.0), Y, 2.0), [x, y])

    def batch(sequences):
        rows = rows_for(sequences)
        values = generator.normal(size=(2, rows, 67)) * np.logspace(-4, 1.2, rows)[:, None]
        values[:, 0, :6] = 0, 1, -1, 200, -200, 1e30
        return {"x": values[0], "y": values[1]}

    return Case(g.finish(**results), batch, tolerance=2e-6, tolerances={"triton": 2e-5, "tvm": 2e-5})


@case
def norms_and_moves(g, generator):
    x, angles, chosen = g.input("x", 120), g.input("angles", 40), g.input("chosen", 1, "int32", "chosen")
    gain, view = g.weight(torch.randn(1, 120)), g(ops.slice_columns, x, 16, 40)
    results = {
        f"norm_{group}_{centred}": g(ops.norm, x, group, 1e-3, centred, ("mul", X, Y), [gain])
        for group, centred in ((120, False), (120, True), (60, False), (40, True))
    }
    results |= {kind: g(ops.reduce, x, kind, 60) for kind in ("sum", "mean", "amax")}
    results |= {
        "rope": g(ops.rope, x, angles, view),
        "joined": g(ops.concat, [g(ops.slice_columns, x, 3, 21), view, x]),
        "gathered": g(ops.gather_columns, x, g.weight(torch.randint(120, (1, 33)).int(), "int32")),
        "taken": g(ops.take_rows, view, chosen),
        "taken_or": g(ops.take_rows_or, x, chosen, gain),
        "together": g(ops.gather_rows, [view, x], chosen, None),
        "together_or": g(ops.gather_rows, [view, x], chosen, g.weight(torch.randn(1, 160))),
        "looked_up": g(ops.lookup, g.weight(torch.randn(3, 19), "bfloat16"), chosen, 0),
    }

    def batch(sequences):
        rows = rows_for(sequences)
        values = {"x": generator.normal(size=(rows, 120)), "angles": generator.normal(size=(rows, 40))}
        return values | {"chosen": [[rows - 1], [-1], *generator.integers(rows, size=(sequences, 1))]}

    return Case(g.finish(**results), batch)


@twin
def groups_narrower_than_a_vector(g, generator):
    x = g.input("x", 24)
    graph = g.finish(norm=g(ops.norm, x, 8, 1e-3, True, X, []), largest=g(ops.reduce, x, "amax", 6))
    return Case(graph, lambda sequences: {"x": generator.normal(size=(rows_for(sequences), 24))})


def _matmuls(g, generator, dtype):
    experts = torch.randn(7, 64, 21)
    experts[5:] = torch.nan  # which no row chooses, so no kernel may read them
    values, ids = g(ops.top_k, g.input("scores", 5), 3)
    table, one, each = g.weight(experts.flatten(0, 1), dtype), g.input("one", 21), g.input("each", 63)
    gate = [g.weight(torch.randn(63, 21), dtype) for _ in range(2)]
    graph = g.finish(
        values=values,
        ids=ids,
        spread=g(ops.spread, values, ids, 4),
        gated=g(ops.linear, one, gate, ("add", ("mul", ("sigmoid", X), Y), Z), [each]),
        shared_input=g(ops.routed_linear, one, table, ids, 45),
        own_inputs=g(ops.routed_linear, each, table, ids, 45),
    )

    def batch(sequences):
        """With ties, and inputs that bfloat16 holds exactly."""
        rows = rows_for(sequences)
        values = {
            name: generator.integers(-9, 9, (rows, width)) / 4 for name, width in (("one", 21), ("each", 63))
        }
        return values | {"scores": generator.integers(3, size=(rows, 5))}

    return Case(graph, batch)


@case
def matmuls_and_routing(g, generator):
    return _matmuls(g, generator, "float32")


@twin
def matmuls_and_routing_in_16_bits(g, generator):
    return _matmuls(g, generator, "bfloat16")


@case
def routers(g, generator):
    x, places = g.input("x", 60), g.input("places", 5, "int32")
    values, ids = g(ops.top_k, x, 2, 3)
    floats, row = g(ops.convert, ids, "float32"), g.weight(torch.randn(1, 21))
    graph = g.finish(
        values=values,
        ids=ids,
        floats=floats,
        ids_again=g(ops.convert, floats, "int32"),
        taken=g(ops.take_columns, x, places),
        taken_from_a_weight=g(ops.take_columns, row, ids),
        put=g(ops.put_columns, x, places, g.weight(torch.randn(1, 5))),
        put_in_a_weight=g(ops.put_columns, row, ids, values),
    )

    def batch(sequences):
        """With ties, repeated ids, and ids out of range."""
        rows = rows_for(sequences)
        places = generator.choice([-1, 0, 7, 59, 60], (rows, 5))
        return {"x": generator.integers(9, size=(rows, 60)), "places": places}

    return Case(graph, batch)


@case
def hashing(g, generator):
    steps = [("id", 0), ("id", 2), ("number", 23_456_789_012_345), ("number", -1_000_003), ("mul", 0, 2)]
    steps += [("bitwise_xor", 4, 1), ("remainder", 5, 3), ("number", 2_000_000_011), ("remainder", 5, 7)]
    steps += [(name, 0, 1) for name in FUNCTIONS if name not in ("remainder", "where")] + [("where", 0, 6, 8)]
    graph = g.finish(
        hashes=g(ops.hash_ids, g.input("ids", 3, "int32"), tuple(steps), tuple(range(6, len(steps))))
    )
    return Case(graph, lambda sequences: {"ids": generator.integers(-3, 4, (rows_for(sequences), 3))})


TREE = [-1, 0, 0, 1, 2, 2, 5, 3, 6, 8]


VARIANTS = {
    "full": ("rows", {}),
    "capped": ("rows", {"reach": Reach(3), "softcap": 2.0}),
    "both_ways": ("chains", {"reach": Reach(6, causal=False)}),
    "anchored": ("chains", {"reach": Reach(6, anchored=True)}),
    "side_by_side": ("siblings", {"reach": Reach(9)}),
}


def attending(g, generator, heads, group, dtype, variants=VARIANTS, **options):
    """The first sequence verifies a tree that crosses into a new page. The others have short chains."""
    widths = {"keys": heads.count * heads.key_width, "values": heads.count * heads.value_width}
    if heads.values_in_keys:
        del widths["values"]

    def table(name, width=4, dtype="int32", extent="rows"):
        return add_input(g.graph, name, Type(extent, 80, width, dtype))

    pages = g.input("page_table", 2, "int32", "sequences")
    cache = add_input(g.graph, "cache", paged(sum(widths.values()), dtype))
    for extent in ("earlier", "rows"):
        entries = [table(f"{extent}_{name}", width, "float32", extent) for name, width in widths.items()]
        entries += [None] * heads.values_in_keys
        cache = g(ops.write_cache, cache, *entries, table(extent, extent=extent), pages, heads)
    queries = table("queries", group * widths["keys"], "float32")
    results, query_heads = {}, heads.count * group
    for name, (rows, fields) in variants.items():
        spec, per_head = Attention(heads, 0.3, **fields), []
        if spec.sinks and spec.alibi:  # these differ from row to row
            per_head = [g(ops.slice_columns, queries, 1, query_heads)]
        elif spec.sinks:
            per_head = [g.weight(torch.tensor([[200.0, -200.0, *range(query_heads - 2)]]))]
        if spec.alibi:
            per_head.append(g.weight(torch.rand(1, query_heads)))
        if spec.relative:
            per_head.append(g(ops.slice_columns, queries, 3, query_heads * spec.relative))
        results[name] = g(ops.attention, queries, cache, table(rows), pages, spec, per_head)

    def batch(sequences):
        tables = {name: [] for name in ("earlier", "rows", "chains", "siblings")}
        for sequence in range(sequences):
            start, parents = (sequence % 3, range(-1, sequence % 2)) if sequence else (29, TREE)
            first = len(rows := tables["rows"])
            tables["earlier"] += [[sequence, i, i, -1] for i in range(start)]
            for i, parent in enumerate(parents):
                position = start if parent < 0 else rows[first + parent][1] + 1
                rows.append([sequence, position, start + i, -1 if parent < 0 else first + parent])
                tables["chains"].append([sequence, start + i, start + i, first + i - 1 if i else -1])
                tables["siblings"].append([sequence, start, start + i, -1])
        vectors = {
            f"{extent}_{name}": generator.normal(size=(len(tables[extent]), width))
            for extent in ("earlier", "rows")
            for name, width in widths.items()
        }
        if sequences == 1:  # only the rows that see these slots may become NaN
            vectors.get("rows_values", vectors["rows_keys"])[[4, 7]] = vectors["rows_keys"][7] = np.nan
        vectors["queries"] = generator.normal(size=(len(rows), group * widths["keys"]))
        tables = {name: each for name, each in tables.items() if name in inputs(g.graph)}
        return tables | vectors | {"page_table": generator.permutation(66).reshape(-1, 2)[:sequences]}

    return Case(g.finish(cache=cache, **results), batch, **options)


@case
def attention(g, generator):
    return attending(g, generator, KvHeads(2, 10, 10), 3, "float32")


@twin
def attention_in_16_bits(g, generator):
    """Tensor cores round the queries and the softmax's weights too."""
    return attending(g, generator, KvHeads(1, 64, 64), 9, "bfloat16", tolerances={"triton": 3e-2})
