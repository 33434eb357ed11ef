"""What a query sees, and its softmax over one segment of positions at a time.

Bits    a segment's total is exact, so it does not matter which slots a branch happens to be in
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numpy.polynomial import Chebyshev, Polynomial

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Pointer,
    bits_as,
    both,
    cast,
    div,
    either,
    index,
    lane_numbers,
    larger,
    like,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix
from specc.codegen.tvm.kernels.cache import off_the_trunk
from specc.ir.attention import Attention, Reach
from specc.runtime.artifact.tables import Row

SEGMENT = 256  # positions. So many weights of at most 1, in units of 2**-23, add up within 32 bits
LEAST_PEAK = -1e30
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the exponent of a power of two in the low bits


def _power_terms(degree: int) -> list[float]:
    """Of a polynomial near 2**x within 0.5 of 0, and exactly 1 at 0."""
    slope = Chebyshev.interpolate(lambda x: (2**x - 1) / x, degree - 1, [-0.5, 0.5])
    return [1.0, *map(float, slope.convert(kind=Polynomial).coef)]


_COARSE_POWER, _FINE_POWER = _power_terms(4), _power_terms(6)  # within 1e-5, and float32's own rounding


def seen_positions(position: Expr, first: Expr, last: Expr, reach: Reach) -> tuple[Expr, Expr]:
    """Their start and end, for a row of a sequence whose rows span the positions `first` to `last`."""
    start, end = index(0), (position if reach.causal else last) + 1
    if window := reach.window:
        start = larger(first - window if reach.anchored else position - window + 1, 0)
        end = end if reach.anchored else smaller(end, position + window)
    if reach.chunk:
        start = larger(start, div(position, reach.chunk) * reach.chunk)
    return start, end


class QueryRecord(NamedTuple):
    row: Expr
    head: Expr
    tip: Expr  # the row whose branch it sees
    trunk: Expr  # how many positions of that branch lie in their own slots
    low: Expr  # the positions that it sees
    high: Expr

    def within(self, k: Kernel, segment: Expr) -> "QueryRecord":
        low, high = larger(self.low, segment * SEGMENT), smaller(self.high, (segment + 1) * SEGMENT)
        return self._replace(low=k.let(low), high=k.let(high))


@dataclass(frozen=True)
class Softmax:
    """A partial result is a sum of weighted values, and then its peak score and its total weight."""

    k: Kernel
    rows: Matrix
    slots: int  # the most that a sequence can have
    spec: Attention
    sinks: Matrix | None
    slopes: Matrix | None
    biases: Matrix | None

    @property
    def partial_pitch(self) -> int:
        return self._peak + LANES

    @property
    def _peak(self) -> int:
        return self.spec.heads.value_width + -self.spec.heads.value_width % (2 * LANES)

    def end_slot(self, query: QueryRecord) -> Expr:
        """The slot after the last that it sees."""
        k, rows, end = self.k, self.rows, self.k.cell(query.high)
        with (
            k.when(query.high > query.trunk),
            off_the_trunk(k, rows, query.tip) as ancestor,
            k.when(rows[ancestor][Row.POSITION] < query.high),
        ):
            end.set(larger(end.peek(), rows[ancestor][Row.SLOT] + 1))
        return end.get()

    def weigh(
        self,
        products: Pointer,
        query: QueryRecord,
        start: Expr,
        stop: Expr,
        take: Callable[[Callable[[Expr], Expr]], None],
        partial: Pointer,
    ) -> None:
        """From the scaled products of slots `start:stop`. `take` must read each vector of weights once."""
        k, scores = self.k, products + (index(0) - start)
        if softcap := self.spec.softcap:
            with k.loop(start, stop, LANES) as slot:
                scores.set_vector(slot, maths.tanh(k, scores.vector(slot) / splat(softcap)) * splat(softcap))
        with k.when(either(start < query.low, stop > smaller(query.high, query.trunk))):
            self._hide(scores, query, start, stop)
        if self.slopes:
            self._add_alibi(scores, query, self.slopes[query.row][query.head], start, stop)
        if self.biases:
            self._add_biases(scores, query, self.biases[query.row] + query.head * self.spec.relative)
        best = [k.cell(splat(LEAST_PEAK)) for _ in range(2)]
        with k.loop(start, stop, 2 * LANES) as slot:
            for i, each in enumerate(best):
                each.set(larger(each.peek(), scores.vector(slot + i * LANES)))
        peak = maths.across_lanes(k, larger(*(each.get() for each in best)), larger)
        total, one = k.cell(splat(0, "uint32")), splat(1.0)

        def weights_at(at: Expr) -> Expr:
            weights = self._exp(
                products.vector(at) - splat(peak), _COARSE_POWER if self.spec.heads.bits else _FINE_POWER
            )
            total.add(bits_as(weights + one, "uint32"))
            return weights

        take(weights_at)
        ones = cast(stop - start, "uint32") * bits_as(maths.number(1.0), "uint32")
        units = cast(maths.lane_sum(k, total.get()) - ones, "float32")
        partial[self._peak], partial[self._peak + 1] = peak, units * maths.number(2.0**-23)

    def begin(self, result: Pointer, row: Expr, head: Expr) -> None:
        with self.k.loop(0, self._peak, LANES) as column:
            result.set_vector(column, splat(0.0))
        result[self._peak] = larger(self.sinks[row][head], LEAST_PEAK) if self.sinks else LEAST_PEAK
        result[self._peak + 1] = float(bool(self.sinks))

    def fold(self, result: Pointer, partial: Pointer) -> None:
        """Adds the next segment's result."""
        k, peaks = self.k, (result[self._peak], partial[self._peak])
        lesser = self._exp(maths.negated(maths.intrinsic("fabs", peaks[0] - peaks[1])), _FINE_POWER)
        is_new = k.let(peaks[1] > peaks[0])
        old, new = k.let(select(is_new, lesser, 1.0)), k.let(select(is_new, 1.0, lesser))
        with k.loop(0, self.spec.heads.value_width, LANES) as column:
            kept = result.vector(column) * splat(old)
            result.set_vector(column, maths.multiply_add(k.isa, partial.vector(column), splat(new), kept))
        result[self._peak] = select(is_new, peaks[1], peaks[0])
        result[self._peak + 1] = result[self._peak + 1] * old + partial[self._peak + 1] * new

    def finish(self, result: Pointer, out: Pointer) -> None:
        for column, lanes in self.k.spans(self.spec.heads.value_width):
            out.set_vector(column, result.vector(column) / splat(result[self._peak + 1]), lanes)

    def _exp(self, x: Expr, terms: Sequence[float]) -> Expr:
        """For x <= 0, in half the instructions of `maths.exp`. It is exactly 0 for a hidden slot."""
        k, isa, x = self.k, self.k.isa, self.k.let(x)
        x, log2_e = k.let(select(x < like(x, -88.0), -88.0, x)), like(x, 1 / math.log(2))
        shifted = k.let(maths.multiply_add(isa, x, log2_e, like(x, _ROUNDER)))
        rest, value = (
            k.let(maths.multiply_add(isa, x, log2_e, like(x, _ROUNDER) - shifted)),
            like(x, terms[-1]),
        )
        for term in terms[-2::-1]:
            value = k.let(maths.multiply_add(isa, value, rest, like(x, term)))
        bits = bits_as(shifted, "int32")
        return k.let(value * bits_as(bits << like(bits, 23), "float32"))

    def _hide(self, scores: Pointer, query: QueryRecord, start: Expr, stop: Expr) -> None:
        k, rows, end = self.k, self.rows, self.end_slot(query)
        with k.loop(start, stop, LANES) as slot:
            slots = lane_numbers(slot)
            is_seen = both(slots >= like(slots, query.low), slots < like(slots, end))
            scores.set_vector(slot, select(is_seen, scores.vector(slot), -math.inf))
        with off_the_trunk(k, rows, query.tip) as ancestor:
            own, position, parent = (rows[ancestor][each] for each in (Row.SLOT, Row.POSITION, Row.PARENT))
            after_parent = select(parent < 0, position, rows[k.let(larger(parent, 0))][Row.SLOT] + 1)
            last = smaller(select(position < query.low, own + 1, own), stop)
            with k.loop(larger(after_parent, start), last) as slot:
                scores[slot] = -math.inf

    def _add_biases(self, scores: Pointer, query: QueryRecord, biases: Pointer) -> None:
        k, rows, position = self.k, self.rows, self.rows[query.row][Row.POSITION]
        first, end = k.let(larger(position - self.spec.relative + 1, query.low)), query.high
        with k.loop(first, smaller(query.trunk, end)) as slot:
            scores[slot] = scores[slot] + biases[larger(position - slot, 0)]
        with off_the_trunk(k, rows, query.tip) as ancestor:
            slot, own = rows[ancestor][Row.SLOT], rows[ancestor][Row.POSITION]
            with k.when(both(own >= first, own < end)):
                scores[slot] = scores[slot] + biases[larger(position - own, 0)]

    def _add_alibi(self, scores: Pointer, query: QueryRecord, slope: Expr, start: Expr, stop: Expr) -> None:
        """Every key takes the same arithmetic, whether or not its slot is its position."""
        k, rows = self.k, self.rows
        distances, position = k.private(self.slots + LANES), rows[query.row][Row.POSITION]
        with k.loop(start, stop, LANES) as slot:
            slots = lane_numbers(slot)
            distances.set_vector(slot, cast(like(slots, position) - slots, "float32"))
        with off_the_trunk(k, rows, query.tip) as ancestor:
            distances[rows[ancestor][Row.SLOT]] = position - rows[ancestor][Row.POSITION]
        with k.loop(start, stop, LANES) as slot:
            scores.set_vector(slot, scores.vector(slot) - distances.vector(slot) * splat(slope))
