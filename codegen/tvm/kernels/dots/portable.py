"""Dot products for any machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from operator import itemgetter

from tvm import tirx

from specc.codegen.tvm.builder import Expr, Function, Pointer, bits_as, cast, larger, like
from specc.codegen.tvm.isa import Isa
from specc.codegen.tvm.kernels.stored_blocks import chosen_from
from specc.codegen.tvm.maths import across_lanes, lane_sum, multiply_add
from specc.codegen.weights.packing import BLOCK
from specc.ir.schemes import Field, Scheme

Operand = Callable[[int, int], Expr]  # the weights that meet a word of activations, from a lane on
Sums = dict[tuple[int, int], Expr]  # by row and lane


@dataclass(frozen=True)
class Dot(ABC):
    """A chain of products has `chain` columns. A block has `groups` groups, and a group whole chains."""

    isa: Isa
    scheme: Scheme
    activations = "float32"

    @property
    def name(self) -> str:
        """Tells apart the ways of packing activations."""
        return f"{self.activations}_{self.chain}_{self.centre}"

    @property
    def is_whole(self) -> bool:
        return self.activations != "float32"

    @property
    def lanes(self) -> int:
        return self.isa.register_words

    @property
    def registers_for_sums(self) -> int:
        """Beside codes that are being unpacked."""
        return {16: 16, 8: 10, 4: 8}[self.lanes]

    @property
    def tile_rows(self) -> int:
        return {16: 4, 8: 2, 4: 1}[self.lanes]

    @property
    def lone_tile_rows(self) -> int:
        """The most for which unpacking into L1 does not pay. Each count is a loop of its own."""
        return self.registers_for_sums // 2 if self.is_whole and self.lanes > 4 else self.tile_rows

    @property
    def words(self) -> int:
        """Of a block's activations."""
        return {"int8": 8, "int16": 16, "float32": 32}[self.activations]

    @property
    def groups(self) -> int:
        return 2 if any(each.span % BLOCK for each in self.scheme.fields) else 1

    @property
    def chain(self) -> int:
        return BLOCK // self.groups

    @property
    def has_offset(self) -> bool:
        """Whether more than a constant must be taken from the levels."""
        return bool(self.scheme.offsets) or isinstance(self.scheme.zero, Field)

    @property
    def bias(self) -> int:
        """What `operands` adds to the levels."""
        return 0

    @property
    def centre(self) -> int:
        """What a chain takes from its operands, by starting from a word that comes with the activations."""
        return 0 if self.has_offset else self.scheme.constant_zero + self.bias

    def operands(self, f: Function, codes: Expr) -> list[Expr]:
        """From the codes of four columns, a vector for each word of activations that they meet."""
        return [codes]

    @property
    def for_lone_tile(self) -> "Dot":
        """One with the same sums, for operands as they are unpacked."""
        return self

    def for_scratch(self, operand: Operand, word: int, lane: int) -> Expr:
        """What many tiles read in an operand's place."""
        return operand(word, lane)

    def in_every_lane(self, f: Function, row: Pointer, word: int) -> Expr:
        return f.let(tirx.Broadcast(cast(row[word], "int32"), self.lanes))

    def chain_sums(
        self,
        f: Function,
        rows: list[Pointer],
        starts: list[Expr],
        words: range,
        lanes: range,
        operand: Operand,
    ) -> Sums:
        """Each row's start is None unless there is a centre."""
        # Whichever operands are fewer stay in registers while the others pass.
        order = list(product(range(len(rows)), lanes))
        sums = {(i, lane): starts[i] for i, lane in sorted(order, key=itemgetter(len(rows) <= len(lanes)))}
        for word in words:
            x = cache(lambda i, at=word: self.in_every_lane(f, rows[i], at))
            weights = cache(partial(operand, word))
            for i, lane in sums:
                sums[i, lane] = self.add(f, sums[i, lane], weights(lane), x(i))
        return sums

    @abstractmethod
    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr: ...

    def finish(self, total: Expr) -> Expr:
        """A chain's sum, as one number in each lane."""
        return total


class FloatDot(Dot):
    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr:
        operand, x = bits_as(operand, "float32"), bits_as(x, "float32")
        return f.let(operand * x if total is None else multiply_add(self.isa, operand, x, total))


class IntegerDot(Dot):
    """Exact sums in 32 bits, of unsigned levels and rounded activations."""

    activations = "int16"

    @property
    def column_order(self) -> tuple[int, ...]:
        """Of every four activations."""
        return (0, 1, 2, 3) if self.activations == "int8" else (0, 2, 1, 3)

    @property
    def bias(self) -> int:
        return -min((0, *self.scheme.table))

    def step(self, f: Function, sizes: Sequence[Expr]) -> Expr:
        """Of a block's activations, from the absolute values of its two halves."""
        peak = across_lanes(f, larger(*sizes), larger)
        return peak * like(peak, 1 / (127 if self.activations == "int8" else 32767))

    def start(self, f: Function, wholes: Expr) -> Expr:
        """Of a chain, from its activations."""
        total = lane_sum(f, wholes)
        return total * like(total, -self.centre)

    def operands(self, f: Function, codes: Expr) -> list[Expr]:
        if table := [each + self.bias for each in self.scheme.table]:
            codes = f.let(self.seen_as(self.looked_up(f, table, codes), "int32"))
        if self.activations == "int8":
            return [codes]
        halves = self.seen_as(codes, "uint16")
        return [
            f.let(self.seen_as(x, "int32")) for x in (halves & like(halves, 255), halves >> like(halves, 8))
        ]

    def looked_up(self, f: Function, table: list[int], codes: Expr) -> Expr:
        return chosen_from(f, [each & 255 for each in table], f.let(self.seen_as(codes, "uint8")))

    def add(self, f: Function, total: Expr | None, operand: Expr, x: Expr) -> Expr:
        products = self.pairs(operand, x)
        return f.let(products if total is None else total + products)

    def pairs(self, left: Expr, right: Expr) -> Expr:
        """Multiplies 16-bit halves, and adds each lane's two."""
        products = cast(self.seen_as(left, "int16"), "int32") * cast(self.seen_as(right, "int16"), "int32")
        even, odd = (tirx.Shuffle([products], list(range(first, 2 * self.lanes, 2))) for first in (0, 1))
        return even + odd

    def register_of(self, scalar: str) -> str:
        return f"{scalar}x{self.lanes * 32 // int(scalar.lstrip('uint'))}"

    def seen_as(self, vector: Expr, scalar: str) -> Expr:
        return tirx.reinterpret(self.register_of(scalar), vector)
