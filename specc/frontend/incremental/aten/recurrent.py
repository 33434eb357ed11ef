"""Short causal convolutions and linear recurrences, over a slot of state for each sequence."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import named_arguments
from specc.frontend.incremental.cells import (
    PROBE_LENGTH,
    MixesPositions,
    Unsupported,
    cells_at,
    columns_of,
    rows_of,
)
from specc.frontend.incremental.translation import Translation, by_name, rule
from specc.ir import ops
from specc.ir.errors import CompileError
from specc.ir.graph import add_input, add_weight, call, type_of
from specc.ir.lazy import read
from specc.ir.op import Op
from specc.ir.recurrence import Recurrence, log_offsets, padded
from specc.ir.types import slotted


@rule("convolution")
@by_name
def convolution(
    t: Translation, node: Node, input: Node, weight: Node, bias: Node | None, **options: Any
) -> Tensor:
    """Depthwise, and padded by its reach at both ends. What lies past the last position is in no row."""
    x, kernel = t.cells(input), t.constants.value(weight)
    if kernel.ndim != 3 or options["transposed"] or list(options["stride"]) != [1]:
        raise MixesPositions
    (dilation,), (padding,) = options["dilation"], options["padding"]
    if not 0 < padding == (kernel.shape[2] - 1) * dilation:
        raise MixesPositions
    if not options["groups"] == len(kernel) == x.shape[1]:
        raise Unsupported("mixes channels as well as positions, and only a depthwise one has a lowering")
    columns = convolved(t, x.movedim(2, 0), read(kernel)[:, 0].float().T.repeat(1, len(x)), dilation)
    cells = cells_at(torch.arange(PROBE_LENGTH + padding)[:, None, None], columns.view(x.shape[:2]))
    return t.combined("add", cells, bias).movedim(0, 2)


def convolved(t: Translation, x: Tensor, weights: Tensor, dilation: int) -> Tensor:
    """The columns of a causal convolution of `x[positions, ...]` by `weights[taps, columns]`."""
    value = t.columns.value(_at_each_position(x))
    operands, width = [value, add_weight(t.graph, t.site.weights.add(weights))], padded(type_of(value).width)
    return _with_slot(t, ops.convolve, (len(weights) - 1) * dilation * width, width, operands, dilation)


@rule("linear_recurrence")
def linear_recurrence(t: Translation, node: Node) -> Tensor:
    *given, by_element = named_arguments(node).values()
    query, key, value, *gates = (
        _at_each_position(t.cells(each).movedim(1, 0)).flatten(0, 1) for each in given if each is not None
    )
    pairs = torch.cat([query, key], 1)
    group = max(each for each in range(1, len(key) + 1) if _repeats(pairs, each))  # undoes repeated heads
    spec = Recurrence(len(value), len(key) // group, key.shape[1], value.shape[1])
    queries, *inputs = map(t.columns.value, (query[::group], key[::group], value, *gates))
    entry = log_offsets(type_of(each).width for each in inputs)[-1]
    exponents = None
    if by_element is not None:
        matrix = read(t.constants.value(by_element)).float().transpose(0, 1).flatten(1)
        exponents = add_weight(t.graph, t.site.weights.add(matrix.repeat(1, t.shape(node)[0])))
    operands = [*[queries, *inputs, None][:5], exponents]
    columns = _with_slot(t, ops.scan, spec.state_width, entry, operands, spec)
    batch, _, *rest = t.shape(node)
    return cells_at(torch.arange(PROBE_LENGTH)[:, None, None], columns.view(batch, 1, *rest))


def _at_each_position(cells: Tensor) -> Tensor:
    """The columns of `[positions, ...]`, which must be in order and the same at each."""
    by_row, columns = rows_of(cells).flatten(1), columns_of(cells)
    in_order = len(cells) == PROBE_LENGTH and (by_row == torch.arange(PROBE_LENGTH)[:, None]).all()
    if not in_order or (columns != columns[0]).any():
        raise MixesPositions
    return columns[0]


def _repeats(heads: Tensor, times: int) -> bool:
    return torch.equal(heads[::times].repeat_interleave(times, 0), heads)


def _with_slot(t: Translation, op: Op, width: int, entry: int, operands: list[Any], option: Any) -> Tensor:
    """The result's columns. The log has room for one draft, until a round is built around the graph."""
    if t.site.owner != "target":
        raise CompileError(
            f"{t.exported.name} cannot draft, since it has recurrent layers; "
            "use a drafter built on attention, or --draft ngram"
        )
    names = [f"{t.site.owner}.{kind}{len(t.slots) // 2}" for kind in ("state", "log")]
    held = [add_input(t.graph, name, slotted(size)) for name, size in zip(names, (width, entry), strict=True)]
    tables = t.site.signature.inputs(t.graph, "rows", "slot_table")
    result, *newest = call(t.graph, op, *held, *operands, *tables, option)
    t.slots |= zip(names, newest, strict=True)
    return t.columns.register(result)
