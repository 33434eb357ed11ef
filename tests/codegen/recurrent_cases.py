"""Cases for recurrent state. Each is three rounds, since a back end lays out a slot as it likes."""

import torch
from case_kit import Case, case, twin

from specc.ir import ops
from specc.ir.graph import add_input
from specc.ir.recurrence import Recurrence, log_offsets, padded
from specc.ir.types import Type, slotted

ROUNDS = ("rows", "second", "third")
TREE = [-1, 0, 1, 1, 0, 2, 4, 3]  # each row's parent, the anchor being row 0
PATHS = [[], [0], [0, 1, 4], [0, 2, 6], [3, 5]]  # through it, as entries of the log


def three_rounds(g, generator, op, width, inputs, logged, arguments):
    """`inputs` has each operand's width. `arguments` puts them, and the two tables, in the op's order."""
    entry = log_offsets(inputs[name] for name in logged)[-1]
    held = [add_input(g.graph, *each) for each in (("state", slotted(width)), ("log", slotted(7 * entry)))]
    results = {}
    for extent in ROUNDS:
        given = {x: add_input(g.graph, f"{extent}_{x}", Type(extent, 80, n)) for x, n in inputs.items()}
        rows = add_input(g.graph, extent, Type(extent, 80, 4, "int32"))
        table = g.input(f"{extent}_slots".replace("rows_slots", "slot_table"), 9, "int32", "sequences")
        results[f"{extent}_out"], *held = g(op, *held, *arguments(given, rows, table))

    def batch(sequences):
        """The first sequence verifies trees. Every other one moves to a new slot in its second round."""
        made, paths = {}, [[]] * sequences
        for number, extent in enumerate(ROUNDS):
            rows, table = [], []
            for i in range(sequences):
                kept = int(generator.integers(1, 9)) if i == number == 0 else 1
                shape = TREE if i == 0 else range(-1, int(i % 8 == number))
                parents = [*range(-1, kept - 1), *(kept - 1 + each for each in shape[1:])]
                slots = [-1, i, i + 32 * (1 - i % 2), i + 32 * (1 - i % 2)][number : number + 2]
                table.append([*slots, len(rows), kept, len(shape) - 1, len(paths[i]), *paths[i], 0, 0, 0][:9])
                rows += [[i, 0, 0, each if each < 0 else len(rows) + each] for each in parents]
                paths[i] = PATHS[generator.integers(len(PATHS))] if i == 0 else [0] * (len(shape) - 1)
            made |= {extent: rows, "slot_table" if extent == "rows" else f"{extent}_slots": table}
            for name, size in inputs.items():
                least = 0.7 if name == "decays" else -0.5
                made[f"{extent}_{name}"] = generator.uniform(least, 1.0, (len(rows), size))
        return made

    return Case(g.finish(state=held[0], log=held[1], **results), batch, draws=3, refused_by=("tvm",))


def convolving(g, generator, width, taps, dilation):
    weights, tail = g.weight(torch.randn(taps, width)), (taps - 1) * dilation * padded(width)

    def arguments(given, *tables):
        return given["x"], weights, *tables, dilation

    return three_rounds(g, generator, ops.convolve, tail, {"x": width}, ["x"], arguments)


def scanning(g, generator, spec, decays, has_rates, exponents=None):
    keys = spec.key_heads * spec.key_width
    inputs = {"queries": keys, "keys": keys, "values": spec.heads * spec.value_width, "decays": decays}
    inputs |= {"rates": spec.heads} if has_rates else {}

    def arguments(given, *tables):
        return *[*given.values(), None][:5], exponents, *tables, spec

    return three_rounds(g, generator, ops.scan, spec.state_width, inputs, list(inputs)[1:], arguments)


@case
def convolution(g, generator):
    return convolving(g, generator, 67, 3, 2)


@case
def gated_delta_rule(g, generator):
    return scanning(g, generator, Recurrence(2, 1, 6, 20), 2, has_rates=True)


@twin
def decay_by_channel(g, generator):
    return scanning(g, generator, Recurrence(1, 1, 5, 64), 5, has_rates=True)


@twin
def decay_by_element(g, generator):
    return scanning(g, generator, Recurrence(1, 1, 4, 24), 24, False, g.weight(-torch.rand(4, 24)))
