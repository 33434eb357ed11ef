"""CPU attention over several segments of positions, in floats and in integers."""

from functools import cache

import numpy as np
import pytest
from back_ends import OWN_ISA
from graphs import Builder, Runner
from tiers import in_tiers

from specc.ir import ops
from specc.ir.attention import Attention, KvHeads, Reach
from specc.ir.formulas import operand
from specc.ir.graph import add_input
from specc.ir.types import Type, paged

LENGTH, PAGES, GROUP = 600, 20, 3
PLAIN, EVERYTHING = {}, {"reach": Reach(270), "softcap": 9.0, "sinks": True, "alibi": True, "relative": 3}
LAYERS = {
    "int16": (KvHeads(2, 32, 32, bits=16), PLAIN, OWN_ISA),
    "int8": (KvHeads(1, 22, 40, bits=8), EVERYTHING, OWN_ISA),
    "floats": (KvHeads(2, 10, 10), EVERYTHING, OWN_ISA),
    "portable int16": (KvHeads(1, 16, 16, bits=16), PLAIN, "portable"),
}


class Layer:
    def __init__(self, name, threads):
        """With no threads, it runs the definitions."""
        (self.heads, fields, isa), g = LAYERS[name], Builder()
        heads, spec = self.heads, Attention(self.heads, 0.3, **fields)
        widths = [
            heads.count * each for each in (GROUP * heads.key_width, heads.key_width, heads.value_width)
        ]
        self.widths = dict(zip(("queries", "keys", "values"), widths, strict=True))
        queries, keys, values = (
            add_input(g.graph, x, Type("rows", LENGTH, n)) for x, n in self.widths.items()
        )
        rows = add_input(g.graph, "rows", Type("rows", LENGTH, 4, "int32"))
        table = g.input("page_table", PAGES, "int32", "sequences")
        state = add_input(g.graph, "cache", paged(heads.slot_width, "int32" if heads.bits else "float32"))
        state = g(ops.write_cache, state, keys, values, rows, table, heads)
        counts = [heads.count * GROUP * int(x) for x in (spec.sinks, spec.alibi, spec.relative) if x]
        per_head = [g(ops.slice_columns, queries, 0, count) for count in counts]
        if spec.alibi:
            per_head[1] = g(ops.pointwise, ("mul", operand(0), 0.002), [per_head[1]])
        graph = g.finish(cache=state, out=g(ops.attention, queries, state, rows, table, spec, per_head))
        self._run = Runner(graph, isa if threads else None, threads, pages=2 * PAGES)
        self._table = np.random.default_rng(threads).permutation(2 * PAGES).reshape(2, PAGES)

    def text(self, seed):
        """Its queries range from those that weigh all keys alike to those that pick one."""
        generator = np.random.default_rng(seed)
        text = {name: generator.normal(size=(LENGTH, width)) for name, width in self.widths.items()}
        return text | {"queries": text["queries"] * generator.choice([0, 0.1, 1, 3], (LENGTH, 1))}

    def __call__(self, rows, tokens):
        """`tokens` has each row's text and its place there."""
        vectors = {name: np.stack([text[name][i] for text, i in tokens]) for name in self.widths}
        return self._run(rows=rows, page_table=self._table, **vectors)["out"]

    def chains(self, *spans):
        """Each span is a sequence's text, start and stop."""
        rows = [[n, i, i, -1] for n, (_, start, stop) in enumerate(spans) for i in range(start, stop)]
        return self(rows, [(spans[n][0], i) for n, i, _, _ in rows])


layer = cache(Layer)


@pytest.fixture(params=in_tiers(LAYERS, quick=["int16"], slow=["int8", "floats"]))
def name(request):
    return request.param


def test_it_matches_the_definition(name):
    kernels, definitions = layer(name, 5), layer(name, 0)
    text, tolerance = kernels.text(0), 2e-3 if kernels.heads.bits else 2e-5
    text["values"][-1, 0] = text["keys"][-1, -1] = np.nan
    found, expected = (each.chains((text, 0, LENGTH)) for each in (kernels, definitions))
    assert np.isfinite(found[:-1]).all() and np.isnan(found[-1]).all()
    np.testing.assert_allclose(found[:-1], expected[:-1], tolerance, tolerance)


def test_the_largest_sums_do_not_overflow(name):
    kernels = layer(name, 5)
    text = {name: np.full((LENGTH, width), -1.0) for name, width in kernels.widths.items()}
    text["keys"][::2], text["values"][::2] = 1.0, 1.0
    found, expected = (each.chains((text, 0, 300)) for each in (kernels, layer(name, 0)))
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_the_bits_do_not_depend_on_chunks_neighbours_or_threads(name):
    texts, generator = [layer(name, 1).text(seed) for seed in range(2)], np.random.default_rng(0)
    alone = [layer(name, 1).chains((text, 0, LENGTH)) for text in texts]
    for threads in (1, 5):
        starts = np.zeros(2, int)
        while starts.min() < LENGTH:
            stops = np.minimum(starts + generator.choice([0, 1, 2, 7, 30, 200], 2), LENGTH)
            if (stops > starts).any():
                found = layer(name, threads).chains(*zip(texts, starts, stops, strict=True))
                assert np.array_equal(found, np.concatenate([alone[i][starts[i] : stops[i]] for i in (0, 1)]))
            starts = stops


@pytest.mark.parametrize("start", [250, 255, 509, 522])
def test_a_tree_equals_its_branches_where_slots_and_positions_are_in_different_segments(name, start):
    one, many, generator = layer(name, 1), layer(name, 5), np.random.default_rng(start)
    text, other, rows, paths = one.text(0), one.text(1), [[0, start, start, -1]], [[0]]
    for row in range(1, 20):
        parent = int(generator.integers(max(row - 4, 0), row))
        rows.append([0, rows[parent][1] + 1, start + row, parent])
        paths.append([*paths[parent], row])
    for each in (many, one):
        each.chains((text, 0, start))
    branches = [
        one([[0, start + i, start + i, -1] for i in range(len(x))], [(other, i) for i in x])[-1]
        for x in paths
    ]
    for each in (many, one):
        assert np.array_equal(each(rows, [(other, i) for i in range(len(rows))]), branches)
