"""Finds the publisher's codes behind a lazy matrix, however it was stacked, sliced, permuted or viewed.

Each row is followed down to where it is stored, as a `_Lines`. That takes time for each row and each column,
and not for each element.
"""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specc.ir.lazy import Encoding, Gathered, LazyTensor, Reshaped, lazy, nearby, read, sources
from specc.ir.schemes import Prequantized, Quantized, Scheme

_ZERO_CHUNK = 256  # rows


@dataclass(frozen=True, eq=False)
class _Lines:
    """Column `j` of the matrix's row `places[i]` is the element `starts[i] + steps[j]` of some tensor."""

    places: Tensor
    starts: Tensor  # [line, axis]
    steps: Tensor  # [column, axis], none negative

    def only(self, chosen: Tensor | slice) -> "_Lines":
        return _Lines(self.places[chosen], self.starts[chosen], self.steps)

    def within(self, start: Sequence[int], shape: Sequence[int]) -> "_Lines":
        """Those that lie wholly in that box, counted from its corner."""
        starts = self.starts - torch.tensor(start)
        inside = ((starts >= 0) & (starts + self.steps.amax(0) < torch.tensor(shape))).all(1)
        return replace(self, starts=starts).only(inside)


@dataclass(frozen=True, eq=False)
class Piece:
    """The matrix's rows `places` are the `rows` of `source`, from its stored column `first` on."""

    places: Tensor
    source: Prequantized
    rows: Tensor
    first: int
    column_order: Tensor | None  # as that of `Prequantized`

    @property
    def format(self) -> Hashable:
        """Equal for rows that one matmul can take."""
        return self.source.scheme, None if self.column_order is None else self.column_order.numpy().tobytes()

    def read(self, start: int, stop: int, width: int) -> Quantized:
        whole = self.source.read(start, stop)
        numbers = [
            field.bits_of(each[:, self.first // field.span if field.span else 0 :][:, : field.count(width)])
            for field, each in zip(whole.scheme.fields, whole.numbers, strict=True)
        ]
        return Quantized(whole.scheme, whole.codes[:, self.first : self.first + width], numbers)


class Codes:
    """A matrix whose rows all have one scheme, or are zeros. Each row's columns are in their stored order."""

    def __init__(self, matrix: Tensor, pieces: Sequence[Piece]) -> None:
        self.matrix, self.pieces, self.scheme = matrix, pieces, pieces[0].source.scheme
        self.shape = shape = len(matrix), matrix.shape[1]
        self.is_reordered = any(each.column_order is not None for each in pieces)
        self._owners, self._rows = torch.full(shape[:1], -1), torch.zeros(shape[0], dtype=torch.long)
        for number, piece in enumerate(pieces):
            self._owners[piece.places], self._rows[piece.places] = number, piece.rows

    def read(self, start: int, stop: int) -> Quantized:
        owners, width, parts, places = self._owners[start:stop], self.shape[1], [], []
        for owner in owners.unique().tolist():
            (own,) = (owners == owner).nonzero(as_tuple=True)
            if owner < 0:
                parts.append(zero_rows(self.scheme, len(own), width))
                places.append(own)
                continue
            for first, last, which, rows in nearby(self._rows[start + own]):
                parts.append(taken(self.pieces[owner].read(first, last, width), rows))
                places.append(own[which])
        return taken(joined(parts), torch.cat(places).argsort())

    def column_orders(self, rows: Tensor) -> Tensor:
        """Of each of those rows."""
        orders = [each.column_order for each in self.pieces] + [None]
        same = torch.arange(self.shape[1])
        return torch.stack(
            [same if (x := orders[each]) is None else x for each in self._owners[rows].tolist()]
        )

    def other_rows(self) -> Tensor:
        return (self._owners < 0).nonzero()[:, 0]


def codes_of(*parts: Tensor) -> Codes | None:
    """Of the parts, one below the other. None unless they are exactly those codes' values."""
    if not any(map(sources, parts)) or len({part.dtype for part in parts}) > 1:
        return None
    matrix = torch.cat([lazy(part) for part in parts])
    pieces = pieces_of(matrix)
    if len({each.source.scheme for each in pieces}) != 1:
        return None
    codes = Codes(matrix, pieces)
    if len(others := codes.other_rows()):
        rest = matrix.index_select(0, others)
        if zero_rows(codes.scheme, 1, 16).values().any() or not _are_zeros(rest):
            return None
    return codes


def stored_dtype(*parts: Tensor) -> str:
    """The dtype of a weight that holds the parts exactly, and as their publisher did if it can."""
    if codes := codes_of(*parts):
        return codes.scheme.name
    dtype = _common(_narrowest(part) for part in parts if sources(part) or not _are_zeros(part))
    return str(dtype).removeprefix("torch.")


def alike_rows(matrices: Tensor) -> list[Tensor]:
    """Divides the outputs of `[matrix, output, input]`, so that in each matrix a group has one format."""
    count, outputs, width = matrices.shape
    formats, numbers = torch.zeros(count * outputs, dtype=torch.long), dict[Hashable, int]()
    for piece in pieces_of(matrices.reshape(-1, width)) if sources(matrices) else ():
        formats[piece.places] = numbers.setdefault(piece.format, len(numbers) + 1)
    if len(formats.unique()) == 1:
        return [torch.arange(outputs)]
    groups = formats.view(count, outputs).unique(dim=1, return_inverse=True)[1]
    return sorted(
        ((groups == each).nonzero()[:, 0] for each in groups.unique()), key=lambda rows: int(rows[0])
    )


def quick_to_read(matrix: Tensor) -> Tensor:
    """The same values. A few of its rows can be decoded alone, even if they were a view of a stack."""
    encodings = [each.encoding for each in matrix.slices] if isinstance(matrix, LazyTensor) else []
    codes = codes_of(matrix) if any(isinstance(each, Reshaped | Gathered) for each in encodings) else None
    if codes is None or len({each.format for each in codes.pieces}) > 1:
        return matrix
    return lazy(Prequantized(codes.scheme, codes.shape, codes.read, codes.pieces[0].column_order))


def pieces_of(matrix: Tensor) -> list[Piece]:
    """Leaves out the rows that are not a run of one stored row's codes."""
    rows, columns = map(torch.arange, matrix.shape)
    lines = _Lines(rows, torch.stack([rows, rows * 0], 1), torch.stack([columns * 0, columns], 1))
    return list(_in_tensor(matrix, lines))


def zero_rows(scheme: Scheme, count: int, width: int) -> Quantized:
    """Their values are 0, if the scheme has a way to say so."""
    zero = scheme.zero if isinstance(scheme.zero, int) else 0
    code = zero if not scheme.table else scheme.table.index(zero) if zero in scheme.table else 0
    numbers = [  # a divisor is a power of two
        torch.full((count, field.count(width)), field.divides << max(field.bits - 2, 0), dtype=torch.int32)
        for field in scheme.fields
    ]
    return Quantized(scheme, torch.full((count, width), code, dtype=torch.uint8), numbers)


def joined(parts: Sequence[Quantized]) -> Quantized:
    if len(parts) == 1:
        return parts[0]
    numbers = [torch.cat(same) for same in zip(*(each.numbers for each in parts), strict=True)]
    return Quantized(parts[0].scheme, torch.cat([each.codes for each in parts]), numbers)


def taken(whole: Quantized, rows: Tensor) -> Quantized:
    if torch.equal(rows, torch.arange(len(whole.codes))):
        return whole
    codes, *numbers = (each.index_select(0, rows) for each in (whole.codes, *whole.numbers))
    return Quantized(whole.scheme, codes, numbers)


def _in_tensor(tensor: Tensor, lines: _Lines) -> Iterator[Piece]:
    if not isinstance(tensor, LazyTensor) or tensor.dtype != torch.float32:  # a cast has rounded them
        return
    # Sorted, so that a stack of many experts does not compare each with every line.
    lines = lines.only(lines.starts[:, 0].argsort(stable=True))
    tops = lines.starts[:, 0].tolist()
    for each in tensor.slices:
        first, end = (bisect_left(tops, each.start[0] + at) for at in (0, each.shape[0]))
        if first == end:
            continue
        inside = lines.only(slice(first, end)).within(each.start, each.shape)
        axes = torch.tensor([[int(ours == axis) for axis in range(len(each.origin))] for ours in each.axes])
        if len(inside.places):
            starts = inside.starts @ axes + torch.tensor(each.origin)
            yield from _in_encoding(each.encoding, _Lines(inside.places, starts, inside.steps @ axes))


def _in_encoding(encoding: Encoding, lines: _Lines) -> Iterator[Piece]:
    if isinstance(encoding, Reshaped):
        yield from _in_tensor(encoding.source, _reshaped(lines, encoding.shape, encoding.source.shape))
    elif isinstance(encoding, Gathered):
        for each in _gathered(lines, encoding.dim, encoding.ids):
            yield from _in_tensor(encoding.source, each)
    elif isinstance(encoding, Prequantized) and not lines.steps[:, 0].any():
        for start, same in _by_start(lines, 1):
            columns = start + lines.steps[:, 1]
            if encoding.column_order is not None:
                columns = encoding.column_order.argsort()[columns]
            columns, order = columns.sort()
            first, spans = int(columns[0]), [each.span for each in encoding.scheme.fields if each.span]
            if (columns.diff() == 1).all() and not any(first % span for span in spans):
                is_in_order = (order.diff() == 1).all()
                yield Piece(same.places, encoding, same.starts[:, 0], first, None if is_in_order else order)


def _reshaped(lines: _Lines, shape: Sequence[int], other: Sequence[int]) -> _Lines:
    """The two parts of an index can be converted apart if their sum carries into no other axis."""
    starts, steps = lines.starts @ _strides(shape), lines.steps @ _strides(shape)
    flat = starts + steps.min(), steps - steps.min()
    starts, steps = (each[:, None] // _strides(other) % torch.tensor(other) for each in flat)
    return _Lines(lines.places, starts, steps).within([0] * len(other), other)


def _gathered(lines: _Lines, dim: int, ids: Tensor) -> Iterator[_Lines]:
    if not lines.steps[:, dim].any():
        starts = lines.starts.clone()
        starts[:, dim] = ids[starts[:, dim]]
        yield replace(lines, starts=starts)
        return
    for start, same in _by_start(lines, dim):
        starts, steps, along = same.starts.clone(), same.steps.clone(), ids[start + same.steps[:, dim]]
        starts[:, dim], steps[:, dim] = along.min(), along - along.min()
        yield _Lines(same.places, starts, steps)


def _by_start(lines: _Lines, axis: int) -> Iterator[tuple[int, _Lines]]:
    starts = lines.starts[:, axis]
    return ((start, lines.only(starts == start)) for start in starts.unique().tolist())


def _strides(shape: Sequence[int]) -> Tensor:
    return torch.tensor([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _are_zeros(matrix: Tensor) -> bool:
    return not any(read(matrix[at : at + _ZERO_CHUNK]).any() for at in range(0, len(matrix), _ZERO_CHUNK))


def _narrowest(tensor: Tensor) -> torch.dtype:
    """Sees through a cast that only widened it."""
    if tensor.dtype != torch.float32 or not isinstance(tensor, LazyTensor):
        return _common([tensor.dtype])
    encodings = (each.encoding for each in tensor.slices)
    return _common(_narrowest(x.source) if isinstance(x, Reshaped | Gathered) else x.dtype for x in encodings)


def _common(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    found = set(dtypes)
    return found.pop() if found in ({torch.bfloat16}, {torch.float16}) else torch.float32
