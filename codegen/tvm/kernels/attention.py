"""Paged grouped-query attention over chains, trees and windows. Reference: ops.attention.

Split   threads take turns at tiles: a few queries of one sequence that share a key head
Bits    a score is one chain over columns, and an output one chain over slots. A hidden slot adds exactly
        0 and the softmax's total is exact, so it does not matter which slots a branch happens to be in
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from specc.codegen.plan.layout import round_up
from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    LANES,
    Cell,
    Expr,
    Pointer,
    both,
    cast,
    ceil_div,
    differs,
    div,
    either,
    equal,
    first_lanes,
    index,
    lane_numbers,
    larger,
    like,
    mod,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.cache import CacheView, off_the_trunk, trunk_length
from specc.codegen.tvm.kernels.panels import LINE
from specc.codegen.tvm.kernels.rowwise import copy
from specc.ir import ops
from specc.ir.attention import Attention
from specc.ir.types import ITEM_BYTES, PAGE_SIZE
from specc.runtime.artifact.tables import Row

_MAX_TILE, _KEYS_AT_ONCE = 8, 2
_QUANTUM = 2.0**20  # a double this large keeps multiples of 2**-32, whose sums are exact in any order


@kernel(ops.attention)
def attention(
    k: Kernel,
    out: Matrix,
    queries: Matrix,
    cache: Matrix,
    rows: Matrix,
    page_table: Matrix,
    spec: Attention,
    per_head: Sequence[Matrix] = (),
) -> None:
    count, first, turn = rows.count, k.cell(0), k.cell(0)
    with k.loop(0, count) as row:
        sequence = rows[row][Row.SEQUENCE]
        following = rows[smaller(row + 1, count - 1)][Row.SEQUENCE]
        with k.when(either(equal(row + 1, count), differs(following, sequence))):
            view = CacheView(cache, page_table[sequence], spec.heads)
            softmax = _Softmax(
                k,
                rows,
                first.get(),
                row,
                page_table.width * PAGE_SIZE,
                spec,
                *spec.operands(per_head),
            )
            tile = _Tile(k, out, queries, view, softmax)
            total = k.let((row + 1 - first.get()) * tile.group)
            tiles = k.let(ceil_div(total, tile.height))
            with k.loop(0, spec.heads.count) as head, k.loop(0, tiles) as number:
                with k.when(equal(mod(turn.get(), k.threads), k.thread)):
                    tile.attend(head, *(k.let(div((number + i) * total, tiles)) for i in (0, 1)))
                turn.add(1)
            first.set(row + 1)


@dataclass(frozen=True)
class _Softmax:
    """For the rows of one sequence."""

    k: Kernel
    rows: Matrix
    first_row: Expr
    last_row: Expr
    slots: int  # the most that it can have
    spec: Attention
    sinks: Matrix | None
    slopes: Matrix | None
    biases: Matrix | None

    def visible(self, row: Expr) -> tuple[Expr, Expr]:
        """The slots that hold all that a row sees."""
        start, end = self._in_window(row)
        if chunk := self.spec.reach.chunk:
            start = larger(start, div(self.rows[row][Row.POSITION], chunk) * chunk)
        return start, end

    def _in_window(self, row: Expr) -> tuple[Expr, Expr]:
        reach = self.spec.reach
        end = self.rows[row if reach.causal else self.last_row][Row.SLOT] + 1
        if not reach.window:
            return index(0), end
        if reach.anchored:
            return larger(self.rows[self.first_row][Row.POSITION] - reach.window, 0), end
        position = self.rows[row][Row.POSITION]
        start = larger(position - reach.window + 1, 0)
        return start, end if reach.causal else smaller(end, position + reach.window)

    def weigh(self, scores: Pointer, row: Expr, query_head: Expr, start: Expr, stop: Expr) -> Expr:
        """Turns the products in `start:stop` into weights, and returns their total."""
        k, rows, softcap = self.k, self.rows, self.spec.softcap
        low, high = map(k.let, self.visible(row))
        with k.loop(start, stop, LANES) as slot:
            score, slots = scores.vector(slot) * splat(self.spec.scale), lane_numbers(slot)
            if softcap:
                score = maths.tanh(k, score / splat(softcap)) * splat(softcap)
            is_seen = both(slots >= like(slots, low), slots < like(slots, high))
            scores.set_vector(slot, select(is_seen, score, -math.inf))
        with off_the_trunk(k, rows, row) as ancestor:
            own, position, parent = (rows[ancestor][each] for each in (Row.SLOT, Row.POSITION, Row.PARENT))
            after_parent = select(parent < 0, position, rows[k.let(larger(parent, 0))][Row.SLOT] + 1)
            with k.loop(larger(after_parent, start), select(position < low, own + 1, own)) as slot:
                scores[slot] = -math.inf
        if self.slopes:
            self._add_alibi(scores, row, self.slopes[row][query_head], start, stop)
        if self.biases:
            self._add_biases(scores, row, self.biases[row] + query_head * self.spec.relative, low)
        best = k.cell(splat(-math.inf))
        with k.loop(start, stop, LANES) as slot:
            best.set(larger(scores.vector(slot), best.peek()))
        peak, total = splat(maths.across_lanes(k, best.get(), larger)), k.cell(splat(0.0, "float64"))
        quantum = splat(_QUANTUM, "float64")
        with k.loop(start, stop, LANES) as slot:
            weight = maths.exp(k, scores.vector(slot) - peak)
            scores.set_vector(slot, weight)
            total.add(k.let(cast(weight, "float64") + quantum) - quantum)
        of_keys = cast(maths.lane_sum(k, total.get()), "float32")
        if not self.sinks:
            return of_keys
        # If this overflows, the output is rightly 0.
        of_sink = maths.exp(k, splat(self.sinks[row][query_head]) - peak)
        return of_keys + maths.across_lanes(k, of_sink, larger)

    def _add_biases(self, scores: Pointer, row: Expr, biases: Pointer, low: Expr) -> None:
        k, rows, position = self.k, self.rows, self.rows[row][Row.POSITION]
        first = k.let(larger(position - self.spec.relative + 1, low))
        with k.loop(first, larger(trunk_length(k, rows, row), first)) as slot:
            scores[slot] = scores[slot] + biases[position - slot]
        with off_the_trunk(k, rows, row) as ancestor, k.when(rows[ancestor][Row.POSITION] >= first):
            slot = rows[ancestor][Row.SLOT]
            scores[slot] = scores[slot] + biases[position - rows[ancestor][Row.POSITION]]

    def _add_alibi(self, scores: Pointer, row: Expr, slope: Expr, start: Expr, stop: Expr) -> None:
        """Every key takes the same arithmetic, whether or not its slot is its position."""
        k, rows = self.k, self.rows
        distances, position = k.private(self.slots + LANES), rows[row][Row.POSITION]
        with k.loop(start, stop, LANES) as slot:
            slots = lane_numbers(slot)
            distances.set_vector(slot, cast(like(slots, position) - slots, "float32"))
        with off_the_trunk(k, rows, row) as ancestor:
            distances[rows[ancestor][Row.SLOT]] = position - rows[ancestor][Row.POSITION]
        with k.loop(start, stop, LANES) as slot:
            scores.set_vector(slot, scores.vector(slot) - distances.vector(slot) * splat(slope))


class _Tile:
    """Query `i` of a sequence and key head is in its row `i // group`."""

    def __init__(self, k: Kernel, out: Matrix, queries: Matrix, view: CacheView, softmax: _Softmax) -> None:
        self._k, self._out, self._queries, self._view, self._softmax = k, out, queries, view, softmax
        heads = view.heads
        self.group = queries.width // (heads.count * heads.key_width)
        self.height = min(_MAX_TILE, k.isa.accumulators // 2)
        self._pitch = round_up(max(heads.key_width, heads.value_width), 4 * LANES)
        self._score_pitch = softmax.slots + LANES
        self._vectors = k.private(self.height * self._pitch)  # the queries, and later the outputs
        self._scores, self._totals = k.private(self.height * self._score_pitch), k.private(self.height)

    def attend(self, head: Expr, first: Expr, end: Expr) -> None:
        k, heads, count = self._k, self._view.heads, self._k.let(end - first)

        def locate(i: Expr, width: int) -> tuple[Expr, Expr]:
            row = k.let(self._softmax.first_row + div(first + i, self.group))
            return row, (head * self.group + mod(first + i, self.group)) * width

        low, high = k.cell(1 << 40), k.cell(0)
        with k.loop(0, count) as i:
            row, column = locate(i, heads.key_width)
            copy(k, self._vectors + i * self._pitch, self._queries[row] + column, heads.key_width)
            start, stop = self._softmax.visible(row)
            low.set(smaller(low.peek(), start))
            high.set(larger(high.peek(), stop))
        start, stop = low.get(), high.get()
        pages = k.let(div(start, PAGE_SIZE)), k.let(ceil_div(stop, PAGE_SIZE))
        score = self._score_by_slot if heads.values_in_keys else self._score
        for height in range(1, self.height + 1):
            with k.when(equal(count, height)):
                score(height, head, *pages)
        with k.loop(0, count) as i:
            scores, span = self._scores + i * self._score_pitch, (page * PAGE_SIZE for page in pages)
            self._totals[i] = self._softmax.weigh(scores, *locate(i, 1), *span)
        for height in range(1, self.height + 1):
            with k.when(equal(count, height)):
                self._mix(height, head, start, stop, *pages)
        with k.loop(0, count) as i:
            row, column = locate(i, heads.value_width)
            for at, lanes in k.spans(heads.value_width):
                mixed = self._vectors.vector(i * self._pitch + at) / splat(self._totals[i])
                self._out[row].set_vector(column + at, mixed, lanes)

    def _score(self, height: int, head: Expr, first_page: Expr, end_page: Expr) -> None:
        k, view = self._k, self._view
        with k.loop(first_page, end_page) as page:
            keys, sums = view.keys(head, page), self._zeros(height, PAGE_SIZE // LANES)
            upcoming = [view.keys(head, smaller(page + 1, end_page - 1)), view.values(head, page)]
            with k.loop(0, view.heads.key_width) as column:
                for each in upcoming:
                    for line in range(0, PAGE_SIZE * ITEM_BYTES[view.cache.shape.dtype], LINE):
                        k.prefetch((each + column * PAGE_SIZE).address() + line)
                self._accumulate(sums, self._vectors + column, self._pitch, keys + column * PAGE_SIZE)
            self._store(sums, self._scores + page * PAGE_SIZE, self._score_pitch)

    def _score_by_slot(self, height: int, head: Expr, first_page: Expr, end_page: Expr) -> None:
        """For keys that are laid out as values are. A vector is 16 columns of one key."""
        k, width = self._k, self._view.heads.key_width
        with k.loop(first_page, end_page) as page, k.loop(0, PAGE_SIZE, _KEYS_AT_ONCE) as slot:
            keys, sums = self._view.keys(head, page) + slot * width, self._zeros(height, _KEYS_AT_ONCE)
            for column, lanes in k.spans(width):
                loaded = [
                    k.let(first_lanes(maths.floats(keys, i * width + column), lanes, 0.0))
                    for i in range(_KEYS_AT_ONCE)
                ]
                for i, totals in enumerate(sums):
                    query = k.let(first_lanes(self._vectors.vector(i * self._pitch + column), lanes, 0.0))
                    for total, key in zip(totals, loaded, strict=True):
                        total.set(maths.multiply_add(k.isa, query, key, total.peek()))
            for i, totals in enumerate(sums):
                scores = self._scores + (i * self._score_pitch + page * PAGE_SIZE + slot)
                for j, total in enumerate(totals):
                    scores[j] = maths.lane_sum(k, total.get())

    def _mix(
        self, height: int, head: Expr, start: Expr, stop: Expr, first_page: Expr, end_page: Expr
    ) -> None:
        k, size = self._k, self._view.heads.value_width
        vectors = 4 if size % (4 * LANES) == 0 and 4 * height <= k.isa.accumulators - 4 else 2
        with k.loop(0, size, vectors * LANES) as column:
            sums = self._zeros(height, vectors)
            with k.loop(first_page, end_page) as page:
                values, base = self._view.values(head, page) + column, k.let(page * PAGE_SIZE)
                with k.loop(larger(start, base), smaller(stop, base + PAGE_SIZE)) as slot:
                    self._accumulate(
                        sums,
                        self._scores + slot,
                        self._score_pitch,
                        values + (slot - base) * self._view.value_pitch,
                    )
            self._store(sums, self._vectors + column, self._pitch)

    def _zeros(self, height: int, vectors: int) -> list[list[Cell]]:
        return [[self._k.cell(splat(0.0)) for _ in range(vectors)] for _ in range(height)]

    def _accumulate(self, sums: list[list[Cell]], factors: Pointer, pitch: int, source: Pointer) -> None:
        loaded = [maths.floats(source, i * LANES) for i in range(len(sums[0]))]
        for i, totals in enumerate(sums):
            factor = splat(factors[i * pitch])
            for total, vector in zip(totals, loaded, strict=True):
                total.set(maths.multiply_add(self._k.isa, factor, vector, total.peek()))

    @staticmethod
    def _store(sums: list[list[Cell]], destination: Pointer, pitch: int) -> None:
        for i, totals in enumerate(sums):
            for vector, total in enumerate(totals):
                destination.set_vector(i * pitch + vector * LANES, total.peek())
