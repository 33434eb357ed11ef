"""A matmul's inner loop, over weights that are floats or codes."""

from collections.abc import Sequence
from functools import cached_property

from specc.codegen.triton.source import KernelSource, TritonMatrix
from specc.codegen.triton.tiles import Tile, matmuls_for
from specc.codegen.triton.writers.quantized import QuantizedRows, divided, slab_words
from specc.codegen.weights.fragments import BLOCK, LANES, SLAB, codes_of
from specc.ir.schemes import is_quantized, scheme_of
from specc.ir.types import ITEM_BYTES


class WeightTile:
    """The text that multiplies by a block's tile of one matrix, whose outputs start at `first`."""

    together = 1  # rows that are stored as one run

    def __init__(self, matrix: TritonMatrix, tile: Tile, first: str, is_left: bool) -> None:
        self.matrix, self._s, self._tile, self._first = matrix, matrix.source, tile, first
        self._is_left, self.runs = is_left, tile.outputs // self.together
        self.zeros = f"tl.zeros({[tile.outputs, tile.rows][:: 1 if is_left else -1]}, tl.float32)"

    @property
    def pitch(self) -> int:
        return self.matrix.pitch

    def pointers(self) -> str:
        first, last = f"({self._first}) // {self.together}", (self.matrix.shape.capacity - 1) // self.together
        return f"matmul.weight_rows({self.matrix}, {first}, {self.runs}, {last}, {self.pitch})"

    def bytes_in(self, columns: int) -> int:
        """Of one run."""
        return columns * ITEM_BYTES[self.matrix.shape.dtype]

    def add(self, total: str, column: int) -> None:
        """The products of the block at that column of a step."""
        if column == 0:
            stored = f"matmul.plain_tile({self.pointers()}, start, {self.pitch}, {self._tile.depth})"
            function = "products" if self._is_left else "products_by_row"
            self._s.call(f"{total} = matmul.{function}", stored, self._inputs(0, self._tile.depth), total)

    def by_row(self, sums: str) -> str:
        return f"tl.trans({sums})" if self._is_left else sums

    def finished(self, sums: str) -> str:
        """From the `[rows, outputs]` sums of all the parts."""
        return sums

    def _inputs(self, column: int, count: int) -> str:
        sizes = f"{count}, {self.matrix.width}, {self._tile.depth}"
        return self._s.let(f"matmul.inputs(inputs, is_row, start + {column}, {sizes})")


class QuantizedTile(WeightTile):
    """Tensor cores get the levels, which are exact. Scales and offsets stay in float32.

    A group's scale multiplies its sum, and its offset the sum of its inputs.
    """

    together = SLAB

    @property
    def pitch(self) -> int:
        return slab_words(self.matrix)

    def bytes_in(self, columns: int) -> int:
        return columns // BLOCK * 4 * LANES * codes_of(scheme_of(self.matrix.shape.dtype)).bits

    def add(self, total: str, column: int) -> None:
        s, rows = self._s, self._rows()
        scheme = rows.scheme
        early = [i for i in range(len(scheme.scales)) if i not in self._late]
        block = s.let(f"{self._inputs(column, BLOCK)}.to(tl.bfloat16)")
        inputs = divided(s, block, "quantized.columns_in_two", BLOCK // rows.group_size)
        for group, x in zip(rows.groups(column), inputs, strict=True):
            scale = rows.scale(group.column) if scheme.offsets else rows.product(early, group.column)
            if scale:
                s.write(f"{total} = tl.fma(matmul.products({group.levels}, {x}), {scale}, {total})")
            else:
                s.call(f"{total} = matmul.products", group.levels, x, total)
            offset = rows.offset(group.column)
            if rows.has_zero_left:
                offset += f" - {rows.zero(group.column)} * {scale or 1.0}"
            if offset:
                ones = f"tl.full([{self._tile.outputs}, {group.size}], 1.0, tl.bfloat16)"
                s.write(f"{total} = tl.fma({s.let(f'matmul.products({ones}, {x})')}, {offset}, {total})")

    def finished(self, sums: str) -> str:
        scheme = scheme_of(self.matrix.shape.dtype)
        if self._late:
            sums += f" * tl.trans({self._rows().product(self._late, 0)})"
        return sums + f" * {2.0**-scheme.shift}" * bool(scheme.shift and not scheme.offsets)

    @cached_property
    def _late(self) -> list[int]:
        """The scales that can wait until the sums are whole."""
        scheme = scheme_of(self.matrix.shape.dtype)
        return [i for i, each in enumerate(scheme.scales) if not (each.span or scheme.offsets)]

    def _rows(self) -> QuantizedRows:
        return QuantizedRows(self.matrix, self._s.let(self.pointers()), "start", self._tile.depth)


def readers_of(s: KernelSource, weights: Sequence[TritonMatrix], tile: Tile, first: str) -> list[WeightTile]:
    is_left = matmuls_for([each.shape for each in weights], s.tuning).weights_left
    return [
        (QuantizedTile if is_quantized(x.shape.dtype) else WeightTile)(x, tile, first, is_left)
        for x in weights
    ]


def write_loop(s: KernelSource, tile: Tile, sums: dict[str, WeightTile], first: str, length: object) -> None:
    """Sums over `length` columns from `first`. The lines before have the pointers `inputs`, and `is_row`."""
    s.write("\n".join(f"{name} = {reader.zeros}" for name, reader in sums.items()))
    with s.block(f"for step in tl.range(0, {length}, {tile.depth}, num_stages={tile.stages}):"):
        s.write(f"start = {first} + step")
        for column in range(0, tile.depth, BLOCK):
            for name, reader in sums.items():
                reader.add(name, column)
