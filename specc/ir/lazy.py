"""Tensors that stay in their files until arithmetic reads them.

A `LazyTensor` is a list of slices of stored tensors, each with an `Encoding`. Stacking, slicing, transposing
and casting it only edit that list, so a few rows can be read without the rest. A new weight format needs an
`Encoding`, and a reader that returns `lazy(encoding)` for each of its tensors.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from specc.ir.schemes import Prequantized

Item = TypeVar("Item")
aten = torch.ops.aten
_WIDEST_GAP = 16  # rows that are decoded in vain, to save a call


class Encoding(Protocol):
    """How one tensor is stored. `shape` and `dtype` are those of its decoded values."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def decode(self, start: int, stop: int) -> Tensor:
        """That range of its first axis."""


@dataclass(frozen=True, eq=False)
class Plain:
    """Values that need no decoding: a view of a mapped file, or a tensor in memory."""

    values: Tensor

    @property
    def shape(self) -> Sequence[int]:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def decode(self, start: int, stop: int) -> Tensor:
        return self.values[start:stop]


@dataclass(frozen=True, eq=False)
class Reshaped:
    source: Tensor
    shape: Sequence[int]

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def decode(self, start: int, stop: int) -> Tensor:
        row = math.prod(self.shape[1:])
        return _read_flat(self.source, start * row, stop * row).view(stop - start, *self.shape[1:])


@dataclass(frozen=True, eq=False)
class Gathered:
    """`source.index_select(dim, ids)`."""

    source: Tensor
    dim: int
    ids: Tensor

    @property
    def shape(self) -> Sequence[int]:
        return _with(self.source.shape, self.dim, len(self.ids))

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def decode(self, start: int, stop: int) -> Tensor:
        if self.dim:
            return read(self.source[start:stop]).index_select(self.dim, self.ids)
        values = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype)
        for first, last, which, rows in nearby(self.ids[start:stop]):
            values[which] = read(self.source[first:last])[rows]
        return values


@dataclass(frozen=True)
class StoredSlice:
    """The box of a stored tensor that begins at `origin`. It lies at `start` in a lazy tensor."""

    encoding: Encoding
    origin: tuple[int, ...]
    axes: tuple[int | None, ...]  # the stored axis of each of ours; None for an added one, of size 1
    start: tuple[int, ...]
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        sizes = dict(zip(self.axes, self.shape, strict=True))
        first, *others = (slice(at, at + sizes.get(axis, 1)) for axis, at in enumerate(self.origin))
        box = self.encoding.decode(first.start, first.stop)[:, *others]
        kept = [axis for axis in self.axes if axis is not None]
        return box.movedim(kept, list(range(len(kept)))).view(self.shape)

    def narrowed(self, dim: int, start: int, stop: int) -> "StoredSlice":
        first, end = max(start, self.start[dim]), min(stop, self.start[dim] + self.shape[dim])
        origin = self.origin
        if (axis := self.axes[dim]) is not None:
            origin = _with(origin, axis, origin[axis] + first - self.start[dim])
        place, shape = _with(self.start, dim, first - start), _with(self.shape, dim, end - first)
        return StoredSlice(self.encoding, origin, self.axes, place, shape)

    def arranged(self, order: Sequence[int | None]) -> "StoredSlice":
        axes, start = _ordered(self.axes, order, None), _ordered(self.start, order, 0)
        return StoredSlice(self.encoding, self.origin, axes, start, _ordered(self.shape, order, 1))


class LazyTensor(Tensor):
    """Any op without a rule below reads it and returns an ordinary tensor. It cannot be written."""

    slices: tuple[StoredSlice, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, slices: Sequence[StoredSlice], shape: Sequence[int], dtype: torch.dtype) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.slices = tuple(slices)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype}, {len(self.slices)} slices)"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _RULES and (result := _RULES[op](*args, **kwargs)) is not NotImplemented:
            return result
        if op._schema.is_mutable and isinstance(kwargs.get("out", args[0]), LazyTensor):
            raise RuntimeError(f"{op} would write to a weight that is still in its file")
        if op.__name__.startswith("new_"):  # it takes only the dtype and the device
            args = (torch.empty(0, dtype=args[0].dtype), *args[1:])
        args, kwargs = map_aggregate((args, kwargs), read)
        return op(*args, **kwargs)


def lazy(stored: Encoding | Tensor) -> LazyTensor:
    if isinstance(stored, LazyTensor):
        return stored
    encoding = Plain(stored.detach()) if isinstance(stored, Tensor) else stored
    shape = tuple(encoding.shape)
    zeros = (0,) * len(shape)
    whole = StoredSlice(encoding, zeros, tuple(range(len(shape))), zeros, shape)
    return LazyTensor([whole], shape, encoding.dtype)


def read(value: Item) -> Item | Tensor:
    """An ordinary tensor for a lazy one, which may be a view of its file. Anything else as it is."""
    if not isinstance(value, LazyTensor):
        return value
    if len(value.slices) == 1:
        return value.slices[0].read().to(value.dtype)
    whole = torch.empty(value.shape, dtype=value.dtype)
    for each in value.slices:
        whole[tuple(slice(at, at + size) for at, size in zip(each.start, each.shape, strict=True))] = (
            each.read()
        )
    return whole


def simplified(tensor: Tensor) -> Tensor:
    """An ordinary tensor wherever that takes no memory."""
    if isinstance(tensor, LazyTensor) and len(tensor.slices) == 1:
        encoding = tensor.slices[0].encoding
        if isinstance(encoding, Plain) and encoding.dtype == tensor.dtype:
            return read(tensor)
    return tensor


def identity(tensor: Tensor) -> Hashable:
    """Equal for two views of the same stored elements, in the same order."""
    place = tensor.slices if isinstance(tensor, LazyTensor) else (tensor.data_ptr(), tensor.stride())
    return place, tensor.shape, tensor.dtype


def sources(tensor: Tensor) -> set[Prequantized]:
    """The quantized matrices that it is read from."""
    found = set()
    for encoding in {each.encoding for each in tensor.slices} if isinstance(tensor, LazyTensor) else ():
        if isinstance(encoding, Reshaped | Gathered):
            found |= sources(encoding.source)
        elif isinstance(encoding, Prequantized):
            found.add(encoding)
    return found


def nearby(ids: Tensor) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """Ranges that cover the ids: each one's start and stop, which of the ids it has, and where in it."""
    ids, order = ids.sort()
    ends = [*((ids.diff() > _WIDEST_GAP).nonzero()[:, 0] + 1).tolist(), len(ids)] if len(ids) else []
    for start, end in zip([0, *ends], ends, strict=False):
        first = int(ids[start])
        yield first, int(ids[end - 1]) + 1, order[start:end], ids[start:end] - first


def _read_flat(tensor: Tensor, start: int, stop: int) -> Tensor:
    """`tensor.flatten()[start:stop]`, reading nothing else."""
    row = math.prod(tensor.shape[1:])
    first, last = -(-start // row), stop // row
    if first > last:
        return _read_flat(tensor[last], start % row, stop % row)
    parts = [_read_flat(tensor[first - 1], start % row, row)] if start % row else []
    parts += [read(tensor[first:last]).flatten()] if first < last else []
    parts += [_read_flat(tensor[last], 0, stop % row)] if stop % row else []
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _with(values: Sequence[int], place: int, value: int) -> tuple[int, ...]:
    return (*values[:place], value, *values[place + 1 :])


def _ordered(values: Sequence[Item], order: Sequence[int | None], added: Item) -> tuple[Item, ...]:
    return tuple(added if dim is None else values[dim] for dim in order)


# The rules take the arguments of their ATen ops.


def _arrange(x: LazyTensor, order: Sequence[int | None]) -> Tensor:
    """Permutes. None adds an axis of size 1, and one of size 1 may be left out."""
    order = [None if dim is None else dim % x.ndim for dim in order]
    return LazyTensor([each.arranged(order) for each in x.slices], _ordered(x.shape, order, 1), x.dtype)


def _transpose(x: LazyTensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _arrange(x, order)


def _unsqueeze(x: LazyTensor, dim: int) -> Tensor:
    dim %= x.ndim + 1
    return _arrange(x, [*range(dim), None, *range(dim, x.ndim)])


def _slice(
    x: LazyTensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    dim %= x.ndim
    start, end, _ = slice(start, end).indices(x.shape[dim])
    if step != 1:
        return _gather(x, dim, torch.arange(start, max(start, end), step))
    kept = [
        each.narrowed(dim, start, end)
        for each in x.slices
        if start < end and start - each.shape[dim] < each.start[dim] < end
    ]
    return LazyTensor(kept, _with(x.shape, dim, max(end - start, 0)), x.dtype)


def _select(x: LazyTensor, dim: int, index: int) -> Tensor:
    index = range(x.shape[dim])[index]
    return _arrange(
        _slice(x, dim, index, index + 1), [each for each in range(x.ndim) if each != dim % x.ndim]
    )


def _split(x: LazyTensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    sizes = [sizes] * -(-x.shape[dim] // sizes) if isinstance(sizes, int) else sizes
    return [_slice(x, dim, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dim %= tensors[0].ndim
    if len({(each.dtype, _with(each.shape, dim, 0)) for each in tensors}) > 1:
        return NotImplemented
    slices, length = [], 0
    for tensor in tensors:
        for each in lazy(tensor).slices:
            slices.append(replace(each, start=_with(each.start, dim, each.start[dim] + length)))
        length += tensor.shape[dim]
    return LazyTensor(slices, _with(tensors[0].shape, dim, length), tensors[0].dtype)


def _view(x: LazyTensor, shape: Sequence[int]) -> Tensor:
    shape = torch.empty(x.shape, device="meta").view(shape).shape
    if shape == x.shape:
        return _same(x)
    return lazy(Reshaped(x, shape)) if shape and x.numel() else read(x).reshape(shape)


def _cast(x: LazyTensor, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    if device not in (None, x.device):
        return NotImplemented
    if any(each.encoding.dtype != x.dtype for each in x.slices):  # the earlier cast must still round
        x = lazy(Reshaped(x, x.shape))
    return LazyTensor(x.slices, x.shape, dtype or x.dtype)


def _same(x: LazyTensor, **_: Any) -> Tensor:
    return LazyTensor(x.slices, x.shape, x.dtype)


def _squeeze(x: LazyTensor, dims: int | Sequence[int] | None = None) -> Tensor:
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {dim % x.ndim for dim in named if x.shape[dim] == 1}
    return _arrange(x, [dim for dim in range(x.ndim) if dim not in dropped])


def _expand(x: LazyTensor, shape: Sequence[int], **_: Any) -> Any:
    shape = torch.empty(x.shape, device="meta").expand(shape).shape
    if shape.numel() != x.numel():
        return NotImplemented
    return _arrange(x, [*[None] * (len(shape) - x.ndim), *range(x.ndim)])


def _gather(x: Tensor, dim: int, ids: Tensor) -> Tensor:
    """Reads them at once, unless that would lose their codes."""
    dim, ids = dim % x.ndim, read(ids).flatten().long()
    if ((ids < -x.shape[dim]) | (ids >= x.shape[dim])).any():
        raise IndexError(f"an index is out of range for {x.shape[dim]} rows")
    gathered = lazy(Gathered(x, dim, ids % x.shape[dim]))
    return gathered if sources(x) and ids.numel() else read(gathered)


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    *before, ids = indices
    if any(each is not None for each in before) or ids is None or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    dim = len(before)
    return _gather(x, dim, ids).view((*x.shape[:dim], *ids.shape, *x.shape[dim + 1 :]))


_RULES: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _same,
    aten.detach.default: _same,
    aten._to_copy.default: _cast,
    aten.permute.default: _arrange,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.unsqueeze.default: _unsqueeze,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda x, dim=0: [_select(x, dim, index) for index in range(x.shape[dim])],
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: _cat([each.unsqueeze(dim) for each in tensors], dim),
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.expand.default: _expand,
    aten.index_select.default: _gather,
    aten.index.Tensor: _index,
    aten.embedding.default: lambda table, ids, *_: read(_index(table, [ids])),
}
