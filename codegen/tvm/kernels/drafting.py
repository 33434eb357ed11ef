"""Laying out a drafter's rows. References: ops.drafting."""

from collections.abc import Callable

from specc.codegen.tvm.builder import (
    Cell,
    Expr,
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
from specc.ir.ops.round.drafting import LONGEST_MATCH, Span
from specc.runtime.artifact.tables import Outcome, Row


def add_chain(k: Kernel, rows: Matrix, count: Cell, sequence: Expr, first: Expr, length: Expr) -> None:
    start = count.get()
    with k.loop(0, length) as i:
        row = rows[start + i]
        row[Row.SEQUENCE] = sequence
        row[Row.POSITION] = row[Row.SLOT] = first + i
        row[Row.PARENT] = select(i > 0, start + i - 1, -1)
    count.add(length)


@kernel(ops.chain_rows, serial=True)
def chain_rows(
    k: Kernel,
    chains: Matrix,
    inputs: Matrix,
    outcome: Matrix,
    rows: Matrix,
    history: Matrix,
    page_table: Matrix,
    span: Span,
    capacity: int,
) -> None:
    count = k.cell(0)
    with k.loop(0, outcome.count) as sequence:
        fields = outcome[sequence]
        anchor, steps, last = (
            fields[each] for each in (Outcome.ANCHOR, Outcome.DRAFT_STEPS, Outcome.LAST_ROW)
        )
        wanted = k.let(select(fields[Outcome.COUNT] > 0, larger(steps, 0), 0))
        with k.when({"accepted": steps >= 0, "unread": steps > 0, "anchor": wanted > 0}[span.start]):
            start = k.cell(fields[Outcome.ABSORBED] if span.start == "unread" else anchor)
            if span.start == "accepted":
                with lineage(k, rows, last):
                    start.add(-1)
            first, own = start.get(), count.get()
            whole = k.let(anchor - first + larger(smaller(wanted, span.drafts) + span.extra, 0))
            length = k.let(smaller(whole, index(capacity) - own))
            add_chain(k, chains, count, sequence, first, length)
            with k.loop(0, length) as i:
                inputs[own + i][0] = -1 if span.start == "accepted" else span.filler
            if span.start == "accepted":
                with lineage(k, rows, last) as row, k.when((i := rows[row][Row.POSITION] - first) < length):
                    inputs[own + i][0] = row
            else:
                with k.loop(0, smaller(length, anchor + 1 - first)) as i:
                    inputs[own + i][0] = token_at(history, page_table[sequence], k.let(first + i))[0]
            if not span.drafts:
                fields[Outcome.ABSORBED] = first + length
                with k.when(length < whole):
                    fields[Outcome.DRAFT_STEPS] = 0
    chains.set_count(count.get())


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
