"""How a view was taken, so that it can be taken again, or a write to it be put back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specc.frontend.recording.shapes import NotRecordable

aten = torch.ops.aten
Record = Callable[[Any, Any, Mapping[str, Any]], Any]  # takes an op and its arguments
_SAME_ORDER = (
    "alias",
    "detach",
    "flatten",
    "reshape",
    "squeeze",
    "unflatten",
    "unsqueeze",
    "view",
    "view_as",
)
_SCATTERS = {"slice": aten.slice_scatter.default, "select": aten.select_scatter.default}
_OWN_INVERSES = ("transpose", "mT", "t")
_SPLITS = ("chunk", "split", "split_with_sizes")


@dataclass(frozen=True)
class View:
    base: Tensor
    op: Any
    args: Any
    kwargs: Mapping[str, Any]
    place: int | None  # among the results, if the op gives a list

    def taken_again(self, record: Record) -> Tensor:
        if self.op.overloadpacket is aten.as_strided:  # the tape does not keep strides
            raise NotRecordable("a strided view is read after a write")
        result = record(self.op, self.args, self.kwargs)
        return result if self.place is None else result[self.place]

    def put_back(self, value: Tensor, record: Record) -> Tensor:
        """The base, with `value` where the view is."""
        name, options = self.op.overloadpacket.__name__, self.args[1:]
        if name in _SAME_ORDER and value.dtype == self.base.dtype:
            return record(aten.reshape.default, (value, list(self.base.shape)), {})
        if name in _SCATTERS:
            return record(_SCATTERS[name], (self.base, value, *options), self.kwargs)
        if name in _OWN_INVERSES:
            return record(self.op, (value, *options), self.kwargs)
        if name == "permute":
            order = [axis % value.ndim for axis in options[0]]
            return record(self.op, (value, list(map(order.index, range(value.ndim)))), {})
        if name in _SPLITS and self.place is not None:
            parts = list(record(self.op, self.args, self.kwargs))
            parts[self.place] = value
            return record(aten.cat.default, (parts, *options[1:]), self.kwargs)
        raise NotRecordable(f"a tensor is written through {name}")
