"""Laying out a drafter's rows. References: ops.drafting."""

from collections.abc import Callable

from specc.codegen.tvm.builder import (
    Cell,
    Expr,
    Pointer,
    both,
    cast,
    equal,
    index,
    larger,
    select,
    smaller,
)
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.acceptance import lineage
from specc.codegen.tvm.kernels.cache import branch_tokens, token_at
from specc.ir import ops
from specc.ir.ops.round.drafting import LONGEST_MATCH
from specc.runtime.artifact.tables import Outcome, Row


def add_chain(k: Kernel, rows: Matrix, count: Cell, sequence: Expr, first: Expr, length: Expr) -> None:
    start = count.get()
    with k.loop(0, length) as i:
        row = rows[start + i]
        row[Row.SEQUENCE] = sequence
        row[Row.POSITION] = row[Row.SLOT] = first + i
        row[Row.PARENT] = select(i > 0, start + i - 1, -1)
    count.add(length)


@kernel(ops.accepted_rows, serial=True)
def accepted_rows(k: Kernel, accepted: Matrix, origins: Matrix, outcome: Matrix, rows: Matrix) -> None:
    count = k.cell(0)
    with k.loop(0, outcome.count) as sequence, k.when(outcome[sequence][Outcome.DRAFT_STEPS] >= 0):
        anchor, last = outcome[sequence][Outcome.ANCHOR], outcome[sequence][Outcome.LAST_ROW]
        first = k.cell(anchor)
        with lineage(k, rows, last):
            first.add(-1)
        with lineage(k, rows, last) as row:
            origins[count.get() + rows[row][Row.POSITION] - first.get()][0] = row
        add_chain(k, accepted, count, sequence, first.get(), anchor - first.get())
        outcome[sequence][Outcome.ABSORBED] = anchor
    accepted.set_count(count.get())


@kernel(ops.unread_rows, serial=True)
def unread_rows(k: Kernel, rows: Matrix, outcome: Matrix, capacity: int) -> None:
    count = k.cell(0)
    with k.loop(0, outcome.count) as sequence, k.when(outcome[sequence][Outcome.DRAFT_STEPS] > 0):
        fields = outcome[sequence]
        absorbed = fields[Outcome.ABSORBED]
        backlog = k.let(fields[Outcome.ANCHOR] + 1 - absorbed)
        length = k.let(smaller(backlog, index(capacity) - count.get()))
        add_chain(k, rows, count, sequence, absorbed, length)
        fields[Outcome.ABSORBED] = absorbed + length
        with k.when(length < backlog):
            fields[Outcome.DRAFT_STEPS] = 0
    rows.set_count(count.get())


def _drafts_wanted(k: Kernel, fields: Pointer) -> Expr:
    return k.let(select(fields[Outcome.COUNT] > 0, larger(fields[Outcome.DRAFT_STEPS], 0), 0))


@kernel(ops.block_rows, serial=True)
def block_rows(
    k: Kernel,
    rows: Matrix,
    tokens: Matrix,
    outcome: Matrix,
    history: Matrix,
    pages: Matrix,
    most: int,
    spare: int,
    filler: int,
) -> None:
    count = k.cell(0)
    with k.loop(0, outcome.count) as sequence:
        wanted, anchor = _drafts_wanted(k, outcome[sequence]), outcome[sequence][Outcome.ANCHOR]
        with k.when(wanted > 0):
            tokens[count.get()][0] = token_at(history, pages[sequence], anchor)[0]
            with k.loop(1, wanted + spare) as i:
                tokens[count.get() + i][0] = filler
            add_chain(k, rows, count, sequence, anchor, wanted + spare)
    rows.set_count(count.get())


@kernel(ops.extended_rows, serial=True)
def extended_rows(k: Kernel, rows: Matrix, accepted: Matrix, outcome: Matrix, most: int) -> None:
    count = k.cell(0)
    with k.loop(0, accepted.count) as row, k.when(accepted[row][Row.PARENT] < 0):
        sequence, first = accepted[row][Row.SEQUENCE], accepted[row][Row.POSITION]
        end = outcome[sequence][Outcome.ANCHOR] + larger(_drafts_wanted(k, outcome[sequence]) - 1, 0)
        add_chain(k, rows, count, sequence, first, end - first)
    rows.set_count(count.get())


@kernel(ops.shifted_rows, serial=True)
def shifted_rows(k: Kernel, shifted: Matrix, rows: Matrix, offset: int) -> None:
    with k.loop(0, rows.count) as row:
        for field in Row:
            shifted[row][field] = rows[row][field] + offset * (field in (Row.POSITION, Row.SLOT))


@kernel(ops.find_rows, serial=True)
def find_rows(k: Kernel, found: Matrix, wanted: Matrix, among: Matrix, offset: int) -> None:
    with k.loop(0, wanted.count) as i:
        sequence, position = wanted[i][Row.SEQUENCE], wanted[i][Row.POSITION] + offset
        found[i][0] = -1
        with k.loop(0, among.count) as j:
            is_it = both(equal(among[j][Row.SEQUENCE], sequence), equal(among[j][Row.POSITION], position))
            with k.when(both(is_it, found[i][0] < 0)):
                found[i][0] = j


def longest_match(k: Kernel, token: Callable[[Expr], Expr], last: Expr) -> tuple[Expr, Expr]:
    """`token` reads a position of the text, which ends at `last`."""
    newest, longest, source = token(last), k.cell(0), k.cell(last)
    with k.loop(0, last) as end, k.when(equal(token(end), newest)):
        length, most = k.cell(1), k.cell(smaller(end + 1, LONGEST_MATCH))
        with k.repeat_while(length.peek() < most.peek()):
            back = length.get()
            is_same = equal(token(k.let(end - back)), token(k.let(last - back)))
            length.add(select(is_same, 1, 0))
            most.set(select(is_same, most.peek(), 0))
        with k.when(length.get() >= longest.get()):
            longest.set(length.get())
            source.set(end + 1)
    return longest.get(), source.get()


@kernel(ops.match_history)
def match_history(
    k: Kernel, tokens: Matrix, confidences: Matrix, history: Matrix, rows: Matrix, page_table: Matrix
) -> None:
    with k.split(rows.count) as row:
        text = branch_tokens(k, history, rows, page_table, row)
        longest, source = longest_match(k, text.__getitem__, rows[row][Row.POSITION])
        tokens[row][0] = text[source]
        confidences[row][0] = cast(longest, "float32") / cast(longest + 2, "float32")
