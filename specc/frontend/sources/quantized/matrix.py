"""Puts one matrix's codes, scales and zero points into the one form, after checking that they fit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specc.frontend.sources.messages import one_line, refusal
from specc.frontend.sources.quantized.declared import ALL, Grouping
from specc.ir.schemes import Field, Prequantized, Quantized, Scheme
from specc.runtime.errors import SpeccError

RowReader = Callable[[int, int], Tensor]
SCALE_KINDS = {
    **{torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3"},
    **{torch.float8_e8m0fnu: "e8m0", torch.uint8: "e8m0"},
}


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of the matrix `key` in `checkpoint`, by their roles."""

    checkpoint: str
    key: str
    parts: dict[str, Tensor]

    def fault(self, cause: str) -> SpeccError:
        way_out = "check that its config and weights come from the same model, or download them again"
        return refusal(self.checkpoint, f"has a quantized {one_line(self.key)} {cause}", way_out)

    def part(self, role: str, *dtypes: torch.dtype, shape: Sequence[int] | None = None) -> Tensor:
        if (found := self.parts.get(role)) is None:
            raise self.fault(f"without its {role}")
        if found.dtype not in dtypes:
            raise self.fault(f"with its {role} in {str(found.dtype).removeprefix('torch.')}")
        if shape is not None and found.shape != tuple(shape):
            raise self.fault(f"with its {role} in the shape {list(found.shape)}, not {list(shape)}")
        return found

    def grouping(self, shape: Sequence[int], grid: Sequence[int], allowed: Iterable[Grouping]) -> Grouping:
        """The one that gives a matrix of that `shape` that `grid` of scales."""
        fitting = [
            replace(each, rows=each.rows * (grid[0] > 1), columns=each.columns * (grid[1] > 1))
            for each in allowed
            if tuple(grid) == (_count(shape[0], each.rows), _count(shape[1], each.columns))
        ]
        if len({(each.rows, each.columns) for each in fitting}) != 1:
            sizes = f"{shape[0]} x {shape[1]} weights and {grid[0]} x {grid[1]} scales"
            raise self.fault(
                f"with {sizes}, which fit {'several' if fitting else 'none'} of its config's groups"
            )
        return min(fitting, key=lambda each: each.has_zeros)

    def assembled(
        self,
        codes: Scheme,
        shape: tuple[int, int],
        read_codes: RowReader,
        grouping: Grouping,
        scales: Tensor,
        read_zeros: RowReader | None = None,
    ) -> Prequantized:
        """`codes` is a scheme with no fields yet. `read_zeros` counts rows as `scales` does."""
        fields = [Field(SCALE_KINDS[scales.dtype], grouping.columns)]
        scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
        readers = [_for_each_row(lambda start, stop: scales[start:stop], grouping.rows)]
        for role, divides in (("second scale", False), ("global scale", True)):
            if role in self.parts:
                fields.append(Field("f32", ALL, divides))
                readers.append(self._for_the_tensor(role))
        scheme = replace(codes, scales=tuple(fields))
        if read_zeros is not None:
            scheme = replace(scheme, zero=Field(f"u{scheme.bits}", grouping.columns))
            readers.append(_for_each_row(read_zeros, grouping.rows))
        order = self._column_order(shape[1], grouping.columns or shape[1])

        def read(start: int, stop: int) -> Quantized:
            stop = min(stop, shape[0])
            rows = read_codes(start, stop)
            rows = rows.contiguous() if order is None else rows.index_select(1, order)
            return Quantized(scheme, rows, [each(start, stop) for each in readers])

        return Prequantized(scheme, shape, read, order)

    def _for_the_tensor(self, role: str) -> RowReader:
        number = self.part(role, torch.float32, torch.bfloat16, torch.float16)
        if number.numel() != 1:
            raise self.fault(f"with {number.numel()} numbers as its {role}")
        return lambda start, stop: number.float().view(1, 1).repeat(stop - start, 1)

    def _column_order(self, width: int, group: int) -> Tensor | None:
        """Act-order scatters each group's columns, and this order gathers them."""
        if "g_idx" not in self.parts:
            return None
        groups = self.part("g_idx", torch.int32, torch.int64, shape=[width])
        in_order = torch.arange(width) // group
        if (groups == in_order).all() or (groups == -1).all():  # compressed-tensors' "unused"
            return None
        ascending, order = groups.sort(stable=True)
        if (ascending != in_order).any():
            raise self.fault(f"whose g_idx does not share its columns among groups of {group}")
        return order


def _count(size: int, group: int) -> int:
    return -(-size // group) if group else 1


def _for_each_row(read: RowReader, group: int) -> RowReader:
    def expanded(start: int, stop: int) -> Tensor:
        if not group:
            return read(0, 1).repeat(stop - start, 1)
        first = start // group
        return read(first, _count(stop, group)).index_select(0, torch.arange(start, stop) // group - first)

    return expanded
