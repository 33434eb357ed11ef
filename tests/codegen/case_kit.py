"""A case is a small graph and a way to make its inputs for any number of sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from graphs import Builder, Runner
from torch.fx import Graph
from torch.fx.node import map_arg

from specc.codegen.tvm.isa import ISAS
from specc.ir.graph import is_weight, outputs, remove_dead_nodes, type_of, verify, weight_of
from specc.ir.op import Op

CASES, TWINS = {}, {}
_CPU_REPEATS = 5  # emulation is too slow for more than one


@dataclass
class Case:
    graph: Graph
    batch: Callable[[int], dict]
    draws: int = 1  # of a batch of one sequence, if it takes several to meet every branch
    pages: int = 66
    tolerance: float = 2e-5
    tolerances: dict[str, float] = field(default_factory=dict)  # of the back ends that need another
    cleaned: Callable[[dict], None] = lambda results: None  # blanks what a kernel may leave unwritten
    refused_by: tuple[str, ...] = ()  # back ends


def case(function):
    """Registers `function(g, generator)`, which returns a `Case`. It runs on every back end."""
    CASES[function.__name__] = function
    return function


def twin(function):
    """As `case`, for a second size or precision. It covers no op, and is slow on an emulated GPU."""
    TWINS[function.__name__] = function
    return function


def built(name):
    torch.manual_seed(0)
    made = (CASES | TWINS)[name](Builder(), np.random.default_rng(0))
    remove_dead_nodes(made.graph)
    verify(made.graph)
    return made


def batches(made):
    """For each number of sequences."""
    return {1: [made.batch(1) for _ in range(made.draws)], 32: [made.batch(32)]}


def by_definition(made, given):
    """The graph's results, and the ops that had rows to work on."""
    values, exercised = {}, set()
    for node in made.graph.nodes:
        if is_weight(node):
            values[node] = weight_of(node).exact().to(getattr(torch, type_of(node).dtype))
        elif node.op == "placeholder":
            array = given.get(node.target, np.zeros((made.pages, type_of(node).width)))
            values[node] = torch.tensor(np.array(array)).to(getattr(torch, type_of(node).dtype))
        elif node.op == "call_function":
            values[node] = results = node.target(*map_arg(node.args, values.get))
            touched = [
                *map(values.get, node.all_input_nodes),
                *(results if isinstance(results, tuple) else [results]),
            ]
            if isinstance(node.target, Op) and all(map(len, touched)):
                exercised.add(node.target)
    kept = {name: node for name, node in outputs(made.graph).items() if not type_of(node).is_state}
    return {name: values[node].numpy().copy() for name, node in kept.items()}, exercised


def assert_as_defined(made, kind):
    run = Runner(made.graph, None if kind == "torch" else kind, threads=3, pages=made.pages)
    tolerance = made.tolerances.get(kind, made.tolerance)
    for _ in range(_CPU_REPEATS if kind in ISAS and not ISAS[kind].is_foreign else 1):
        for sequences, drawn in batches(made).items():
            for given in drawn:
                found, (expected, _) = run(**given), by_definition(made, given)
                made.cleaned(found), made.cleaned(expected)
                assert expected and found.keys() == expected.keys()
                for name, values in expected.items():
                    where = f"{name}, at {sequences} sequences"
                    np.testing.assert_allclose(
                        found[name], values, tolerance, tolerance, err_msg=where, strict=True
                    )
