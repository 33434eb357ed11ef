import random

import numpy as np
import pytest
from graphs import Builder, Runner

from specc.codegen.plan.layout import bytes_of, lay_out
from specc.codegen.plan.memory import plan_memory
from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import remove_dead_nodes, type_of
from specc.ir.program import Program

DIFFERENCE = ("sub", operand(0), ("mul", operand(1), 0.5))


@pytest.mark.parametrize("seed", range(5))
def test_reusing_memory_changes_no_value_of_a_random_graph(seed):
    chooser, g = random.Random(seed), Builder()
    values = [g.input("x", 32)]
    for _ in range(60):
        left, right = chooser.choice(values[-3:]), chooser.choice(values)
        if chooser.random() < 0.4:
            values.append(
                g(ops.slice_columns, g(ops.concat, [left, right]), chooser.choice([0, 5, 16, 32]), 32)
            )
        else:
            values.append(g(ops.pointwise, DIFFERENCE, [left, right]))
    graph = g.finish(last=values[-1], again=values[-1], other=values[-7])
    remove_dead_nodes(graph)
    x = np.random.default_rng(seed).normal(size=(40, 32))
    found, expected = Runner(graph, "portable")(x=x), Runner(graph)(x=x)
    assert expected.keys() == {"last", "again", "other"}
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_a_chain_of_any_length_needs_two_temporaries():
    g = Builder()
    x = value = g.input("x", 64)
    for _ in range(50):
        value = g(ops.pointwise, DIFFERENCE, [value, x])
    graph = g.finish(result=value)
    layout = lay_out(Program({"main": graph}, {}))
    assert plan_memory(graph, layout).end - layout.end == 2 * bytes_of(type_of(x))
