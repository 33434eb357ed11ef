"""Following the drafts that match. References: ops.acceptance."""

from collections.abc import Iterator
from contextlib import contextmanager

from specc.codegen.tvm.builder import Expr, both, differs, either, equal, select, smaller
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.cache import off_the_trunk, token_at, trunk_length
from specc.ir import ops
from specc.runtime.artifact.tables import NO_TOKEN, Move, Outcome, Row, SequenceField


@kernel(ops.accept, serial=True)
def accept(
    k: Kernel,
    outcome: Matrix,
    committed: Matrix,
    sources: Matrix,
    history: Matrix,
    picks: Matrix,
    tokens: Matrix,
    rows: Matrix,
    page_table: Matrix,
    sequences: Matrix,
    end_ids: Matrix,
    most: int,
) -> None:
    with k.loop(0, sequences.count) as sequence:
        fields = sequences[sequence]
        end = k.let(fields[SequenceField.FIRST_ROW] + fields[SequenceField.ROW_COUNT])
        anchor = k.let(end - fields[SequenceField.SCORED_COUNT])
        child, last, token = (
            k.cell(smaller(anchor, end - 1)),
            k.cell(0),
            k.cell(fields[SequenceField.NEXT_TOKEN]),
        )
        count, ended = k.cell(0), k.cell(0)
        with k.repeat_while(child.peek() >= 0):
            last.set(row := child.get())
            with k.when(anchor < end):
                sources[sequence][count.get()] = source = fields[SequenceField.FIRST_SCORED] + row - anchor
                token.set(picks[source][0])
                committed[sequence][count.get()] = token.get()
                count.add(1)
                is_last = count.get() >= fields[SequenceField.TOKENS_LEFT]
                ended.set(select(either(is_last, equal(token.get(), NO_TOKEN)), 1, 0))
                with (
                    k.loop(0, fields[SequenceField.END_COUNT]) as i,
                    k.when(equal(end_ids[sequence][i], token.get())),
                ):
                    ended.set(1)
            token_at(history, page_table[sequence], rows[row][Row.POSITION] + 1)[0] = token.get()
            child.set(-1)
            with k.loop(row + 1, end) as other:
                matches = both(equal(rows[other][Row.PARENT], row), equal(tokens[other][0], token.get()))
                with k.when(both(matches, child.get() < 0)):
                    child.set(other)
            with k.when(either(differs(ended.get(), 0), equal(count.get(), most))):
                child.set(-1)
        result, newest = outcome[sequence], rows[last.get()][Row.POSITION] + 1
        result[Outcome.COUNT] = count.get()
        result[Outcome.ANCHOR] = newest
        result[Outcome.LAST_ROW] = last.get()
        result[Outcome.DRAFT_STEPS] = select(equal(ended.get(), 0), fields[SequenceField.DRAFT_STEPS], -1)
        result[Outcome.DRAFTED] = result[Outcome.PROPOSED] = 0
        result[Outcome.ABSORBED] = smaller(fields[SequenceField.ABSORBED], trunk_length(k, rows, last.get()))


@contextmanager
def lineage(k: Kernel, rows: Matrix, row: Expr) -> Iterator[Expr]:
    """The row and its ancestors in the table, newest first."""
    current = k.cell(row)
    with k.repeat_while(current.peek() >= 0):
        yield current.get()
        current.set(rows[current.get()][Row.PARENT])


@kernel(ops.misplaced_rows, serial=True)
def misplaced_rows(k: Kernel, moves: Matrix, rows: Matrix, outcome: Matrix) -> None:
    count = k.cell(0)
    with k.loop(0, outcome.count) as sequence:
        last = outcome[sequence][Outcome.LAST_ROW]
        first_position = trunk_length(k, rows, last)
        with off_the_trunk(k, rows, last) as row:
            move = moves[count.get() + rows[row][Row.POSITION] - first_position]
            move[Move.SEQUENCE] = sequence
            move[Move.SOURCE] = rows[row][Row.SLOT]
            move[Move.DESTINATION] = rows[row][Row.POSITION]
        count.add(rows[last][Row.POSITION] + 1 - first_position)
    moves.set_count(count.get())
