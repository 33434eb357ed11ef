"""Writing and reading the draft table. References: ops.recycling."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    Expr,
    Pointer,
    both,
    cast,
    differs,
    div,
    either,
    equal,
    index,
    lane_count,
    lanes_below,
    larger,
    mod,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.cache import token_at
from specc.codegen.tvm.kernels.scores import RowScores
from specc.ir import ops
from specc.ir.ops.round import recycling
from specc.ir.ops.round.recycling import KEY_BITS, MARKS, ORDERS, WHOLE
from specc.runtime.artifact.tables import CANDIDATES, ENTRY_WIDTH, Entry, Row, Scored, SequenceField

_RUN = 32  # vectors of logits that share a vector of peaks
_WORD_BITS = 16


def teaches(i: Expr, scored: Matrix, rows: Matrix, sequences: Matrix) -> Expr:
    return sequences[rows[scored[i][Scored.ROW]][Row.SEQUENCE]][SequenceField.TEACHES] > 0


@kernel(ops.likeliest_tokens)
def likeliest_tokens(
    k: Kernel, tokens: Matrix, shares: Matrix, logits: Matrix, scored: Matrix, rows: Matrix, sequences: Matrix
) -> None:
    """One pass keeps each lane's peak in each run. Only a winner's own `_RUN` logits are read again."""
    lanes, span = lane_count(), lane_count() * _RUN
    width = -(-logits.width // span) * lanes
    found = k.private(width)
    with k.split(logits.count) as i:
        for rank in range(CANDIDATES):
            tokens[i][rank], shares[i][rank] = 0, 0.0
        with k.when(teaches(i, scored, rows, sequences)):
            with k.loop(0, logits.width, span) as first:
                peak = k.cell(splat(-math.inf))
                with k.loop(first, smaller(first + span, logits.width), lanes) as column:
                    values = maths.nan_as_infinity(logits[i].vector(column))
                    if logits.width % lanes:
                        values = select(lanes_below(column, logits.width), values, -math.inf)
                    peak.set(larger(values, peak.peek()))
                found.set_vector(div(first, _RUN), peak.get())
            peaks = RowScores(k, found, width)
            top, total = peaks.peak(), k.cell(maths.number(0.0))
            with k.when(maths.is_finite(top)):
                with k.loop(0, CANDIDATES) as rank:
                    place = peaks.best()
                    value, start = peaks.values[place], k.let(div(place, lanes) * span + mod(place, lanes))
                    with k.when(value > -math.inf):
                        token, heir = k.cell(-1), k.cell(maths.number(-math.inf))
                        with k.loop(start, smaller(start + span, logits.width), lanes) as column:
                            taken = (both(rank > x, equal(tokens[i][x], column)) for x in range(CANDIDATES))
                            own = k.let(select(either(*taken), -math.inf, logits[i][column]))
                            is_it = k.let(select(both(equal(own, value), token.peek() < 0), 1, 0)) > 0
                            token.set(select(is_it, column, token.peek()))
                            heir.set(select(is_it, heir.peek(), larger(own, heir.peek())))
                        peaks.values[place] = heir.get()
                        tokens[i][rank] = token.get()
                        shares[i][rank] = share = maths.exp(k, k.let(value - top) * recycling.SHARPNESS)
                        total.add(share)
                for rank in range(CANDIDATES):
                    shares[i][rank] = shares[i][rank] / total.get()


@kernel(ops.recycle, serial=True)
def recycle(
    k: Kernel,
    table: Matrix,
    likeliest: Matrix,
    shares: Matrix,
    scored: Matrix,
    rows: Matrix,
    tokens: Matrix,
    history: Matrix,
    page_table: Matrix,
) -> None:
    context = k.private(ORDERS, "int32")
    with k.loop(0, scored.count) as i, k.when(shares[i][0] > 0.0):
        row = k.cell(scored[i][Scored.ROW])
        pages, position = page_table[rows[row.get()][Row.SEQUENCE]], rows[row.get()][Row.POSITION]
        with k.loop(0, ORDERS) as back:
            own = k.let(larger(row.get(), 0))
            context[back] = select(row.get() < 0, text_at(k, history, pages, position - back), tokens[own][0])
            row.set(select(row.peek() < 0, -1, rows[own][Row.PARENT]))
        with _entries(k, table, context) as (_, key, entry):
            with k.when(either(differs(entry[Entry.KEY], key), entry[Entry.COUNT] >= recycling.MOST_ROWS)):
                for field in (Entry.COUNT, *range(Entry.WEIGHTS, ENTRY_WIDTH)):
                    entry[field] = div(entry[field], 2)
            with k.when(equal(entry[Entry.COUNT], 0)):
                for field in range(ENTRY_WIDTH):
                    entry[field] = key if field == Entry.KEY else 0
            with k.when(equal(entry[Entry.KEY], key)):
                entry[Entry.COUNT] = entry[Entry.COUNT] + 1
                with k.loop(0, CANDIDATES) as rank:
                    _add(k, entry, likeliest[i][rank], k.let(index(shares[i][rank] * float(WHOLE))))


def _add(k: Kernel, entry: Pointer, token: Expr, weight: Expr) -> None:
    held, weights, same, lightest = entry + Entry.TOKENS, entry + Entry.WEIGHTS, k.cell(-1), k.cell(0)
    with k.loop(0, CANDIDATES) as place:
        same.set(select(both(same.peek() < 0, equal(held[place], token)), place, same.peek()))
        lightest.set(select(weights[place] < weights[lightest.get()], place, lightest.peek()))
    with k.when(same.get() >= 0):
        weights[same.get()] = weights[same.get()] + weight
    with k.when(both(same.get() < 0, weight > weights[lightest.get()])):
        held[lightest.get()], weights[lightest.get()] = token, weight


def text_at(k: Kernel, history: Matrix, pages: Pointer, position: Expr) -> Expr:
    return select(position < 0, -1, token_at(history, pages, k.let(larger(position, 0)))[0])


@contextmanager
def _entries(k: Kernel, table: Matrix, context: Pointer) -> Iterator[tuple[Expr, Expr, Pointer]]:
    """Loops over the orders, with each one's key and entry. `context` has the newest token first."""
    size, key = table.width // (ORDERS * ENTRY_WIDTH), k.cell(0)
    with k.loop(0, ORDERS) as order:
        key.set(((key.peek() + context[order] + 1) * recycling.HASH_FACTOR) & index(2**KEY_BITS - 1))
        slot = k.let(order * size + ((key.get() * size) >> index(KEY_BITS)))
        yield order, key.get(), table.data + slot * ENTRY_WIDTH


class Recall:
    """For one text, which ends at `last`."""

    def __init__(self, k: Kernel, table: Matrix, history: Matrix, pages: Pointer, last: Expr) -> None:
        self._k, self._table, self._marks = k, table, k.private(MARKS // _WORD_BITS, "int32")
        with k.loop(0, MARKS // _WORD_BITS) as word:
            self._marks[word] = 0
        with k.loop(larger(last + 1 - recycling.RECENT, 0), last + 1) as position:
            word, bit = self._mark(token_at(history, pages, position)[0])
            word[0] = word[0] | bit

    @contextmanager
    def after(self, context: Pointer) -> Iterator[tuple[Expr, Expr]]:
        """Loops over tokens and their odds."""
        k = self._k
        with (
            _entries(k, self._table, context) as (order, key, entry),
            k.when(both(equal(entry[Entry.KEY], key), entry[Entry.COUNT] > 0)),
        ):
            root = maths.intrinsic("sqrt", cast(entry[Entry.COUNT], "float32"))
            unit = k.let(_chosen(order, recycling.ORDER_ODDS) / float(WHOLE) / root)
            with k.loop(0, CANDIDATES) as rank:
                word, bit = self._mark(token := entry[rank + Entry.TOKENS.value])
                odds = k.let(unit * cast(entry[rank + Entry.WEIGHTS.value], "float32"))
                yield token, k.let(select((word[0] & bit) > 0, odds * recycling.RECENT_ODDS, odds))

    def _mark(self, token: Expr) -> tuple[Pointer, Expr]:
        mark = self._k.let(token & index(MARKS - 1))
        return self._marks + div(mark, _WORD_BITS), self._k.let(index(1) << mod(mark, _WORD_BITS))


def _chosen(number: Expr, values: Sequence[float]) -> Expr:
    chosen = maths.number(values[0])
    for place, value in enumerate(values[1:], 1):
        chosen = select(equal(number, place), value, chosen)
    return chosen
