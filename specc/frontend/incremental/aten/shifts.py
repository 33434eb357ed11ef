"""Values of earlier positions: shifts, convolutions padded on the left, and hashes of the last ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import named_arguments, op_name
from specc.frontend.incremental.arithmetic import Constant
from specc.frontend.incremental.aten.layout import rearranged
from specc.frontend.incremental.aten.recurrent import convolved
from specc.frontend.incremental.cells import PROBE_LENGTH, MixesPositions, Unsupported, cells_at, columns_of
from specc.frontend.incremental.hashes import Hash
from specc.frontend.incremental.translation import Translation, by_name, reads, rule
from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import call
from specc.ir.lazy import read


@dataclass(frozen=True)
class Padded:
    """`cells[batch, channels, positions]`, after `count` positions that hold `fill[channels, 1]`."""

    cells: Tensor
    count: int
    fill: Tensor


@dataclass(frozen=True)
class Shortened:
    """`cells` without their last `count` positions."""

    cells: Tensor
    axis: int
    count: int


def earlier(t: Translation, cells: Tensor, axis: int, back: int, fill: Tensor | None = None) -> Tensor:
    """The same cells `back` positions before. Before the first they hold `fill`, or zeros."""
    if not back:
        return cells
    if fill is not None and fill.any():
        centred = t.emit.pointwise(("sub", operand(0), operand(1)), cells, Constant(fill))
        return t.emit.pointwise(
            ("add", operand(0), operand(1)), earlier(t, centred, axis, back), Constant(fill)
        )
    x = cells.movedim(axis, 0)
    weights = torch.tensor([[1.0], [0.0]]).repeat(1, x[0].numel())
    rows = torch.arange(PROBE_LENGTH)[:, None]
    return cells_at(rows, convolved(t, x, weights, back)).view(x.shape).movedim(0, axis)


@rule("slice")
@by_name
def sliced(t: Translation, node: Node, input: Node, dim: int, start: Any, end: Any, step: int) -> Any:
    is_positions = [dim % input.meta["val"].ndim] == t.exported.length_axes(input)
    if is_positions and not start and isinstance(end, int) and end < 0 and step == 1:
        cells = t.cells(input)
        if cells.shape[dim] == PROBE_LENGTH:
            return Shortened(cells, dim % cells.ndim, -end)
    return rearranged(t, node)


@reads(Shortened)
def shift(t: Translation, node: Node) -> Tensor:
    """`cat([start, x[:-1]])`."""
    parts, axis = named_arguments(node).values() if op_name(node) == "cat" else ([], 0)
    if len(parts) != 2 or parts[0] in t.data or axis % node.meta["val"].ndim != t.values[parts[1]].axis:
        raise MixesPositions
    start, rest = t.constants.value(parts[0]).float(), t.values[parts[1]]
    if start.shape[axis] != rest.count or (start != start.narrow(axis, 0, 1)).any():
        raise MixesPositions
    return earlier(t, rest.cells, axis, rest.count, start.narrow(axis, 0, 1))


@rule("constant_pad_nd")
@by_name
def pad(t: Translation, node: Node, input: Node, pad: list[Any], value: float) -> Any:
    x, sizes = t.cells(input), list(map(t.constants.value, pad))
    changes = {
        x.ndim - 1 - i: pair for i, pair in enumerate(zip(sizes[::2], sizes[1::2], strict=True)) if any(pair)
    }
    if not changes:
        return x
    if list(changes) != t.exported.length_axes(input) or len(changes) > 1:
        raise Unsupported("has no lowering, except before the first position")
    ((axis, (before, after)),) = changes.items()
    if before > 0 and after == -before:
        return earlier(t, x, axis, before, torch.tensor(float(value)))
    if before > 0 and not after and (axis, x.ndim) == (2, 3):
        return Padded(x, before, torch.full((x.shape[1], 1), float(value)))
    raise MixesPositions


@reads(Padded)
def on_padded(t: Translation, node: Node) -> Any:
    name = op_name(node)
    if name not in ("convolution", "slice", "unfold"):
        raise MixesPositions
    given = named_arguments(node)
    x = t.values[given.pop("input")]
    if name == "convolution":
        return _convolution(t, x, given)
    axis, *bounds, step = given.values()
    if axis not in (2, -1) or step != 1 or (name == "unfold" and bounds != [x.count + 1]):
        raise MixesPositions
    return _stretch(t, x, bounds) if name == "slice" else _windows(t, x, x.count + 1, 1)


def _stretch(t: Translation, x: Padded, bounds: list[Any]) -> Any:
    """A slice that keeps the same distance from both ends at any length."""
    dropped = set()
    for evaluate in (t.constants.short, t.constants.full):
        whole = range(evaluate.length + x.count)
        kept = whole[slice(*(evaluate(each) if isinstance(each, Node) else each for each in bounds))]
        dropped.add((kept.start, whole.stop - kept.stop))
    (before, after), *others = dropped
    if others or not (before + after == x.count or (before < x.count and not after)):
        raise MixesPositions
    if before + after == x.count:
        return earlier(t, x.cells, 2, after, x.fill)
    return Padded(x.cells, x.count - before, x.fill)


def _windows(t: Translation, x: Padded, taps: int, dilation: int) -> Tensor:
    """`[batch, channels, positions, taps]`, oldest first."""
    return torch.stack(
        [earlier(t, x.cells, 2, back * dilation, x.fill) for back in reversed(range(taps))], -1
    )


def _convolution(t: Translation, x: Padded, given: dict[str, Any]) -> Any:
    """With any groups of channels. Padding that it does not use up is left for the next one."""
    kernel = read(t.constants.value(given["weight"])).float()
    (dilation,), taps = given["dilation"], kernel.shape[2]
    left = x.count - (taps - 1) * dilation
    if left < 0 or given["transposed"] or any(given["padding"]) or list(given["stride"]) != [1]:
        raise MixesPositions
    matrices = kernel.flatten(1).chunk(given["groups"])
    if kernel.shape[:2] == (len(matrices), 1) and not x.fill.any() and taps > 1:  # depthwise
        weights = kernel[:, 0].T.repeat(1, len(x.cells))
        columns = convolved(t, x.cells.movedim(2, 0), weights, dilation)
        cells = cells_at(torch.arange(PROBE_LENGTH), columns.view(*x.cells.shape[:2], 1)).mT
    else:
        groups = _windows(t, x, taps, dilation).transpose(1, 2).flatten(2).chunk(len(matrices), -1)
        cells = torch.cat(list(map(t.emit.linear, groups, matrices)), -1)
    cells = t.combined("add", cells, given["bias"]).mT
    bias = t.constants.value(given["bias"])
    fill = torch.conv1d(
        x.fill.expand(-1, taps), kernel, None if bias is None else bias.float(), groups=len(matrices)
    )
    return Padded(cells, left, fill) if left else cells


@rule("hashed_ids")
def hashed_ids(t: Translation, node: Node) -> Tensor:
    tokens, hash_ = node.args
    assert isinstance(tokens, Node) and isinstance(hash_, Hash)
    ids = t.emit.pointwise(("add", operand(0), 1.0), t.cells(tokens).reshape(-1, 1))
    window = torch.cat([earlier(t, ids, 0, back) for back in reversed(range(hash_.window))], 1)
    hashes = call(t.graph, ops.hash_ids, t.columns.ids(columns_of(window[0])), hash_.steps, hash_.results)
    (axis,), shape = t.exported.length_axes(node), t.shape(node)
    return t.columns.cells(hashes).view(PROBE_LENGTH, *shape[:axis], *shape[axis + 1 :]).movedim(0, axis)
