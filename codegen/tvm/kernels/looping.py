"""Going on to the next round without the host. Reference: ops.advance."""

from specc.codegen.tvm.builder import select
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.drafting import add_chain
from specc.ir import ops
from specc.ir.ops.round.looping import entry_width
from specc.runtime.artifact.tables import Outcome, Scored, SequenceField


@kernel(ops.advance, serial=True, changes_gate=True)
def advance(
    k: Kernel,
    rows: Matrix,
    tokens: Matrix,
    scored: Matrix,
    sequences: Matrix,
    log: Matrix,
    outcome: Matrix,
    committed: Matrix,
    drafts: Matrix,
) -> None:
    total, goes_on, live = k.cell(0), k.cell(1), k.let(sequences.count)
    with k.loop(0, live) as sequence:
        own, fields, first = sequences[sequence], outcome[sequence], total.get()
        count, drafted, done = map(
            k.let, (fields[Outcome.COUNT], fields[Outcome.DRAFTED], own[SequenceField.ROUND])
        )
        entry = log[sequence] + (1 + done * entry_width(drafts.width))
        entry[0], entry[1] = count, drafted
        with k.loop(0, count) as i:
            entry[2 + i] = committed[sequence][i]
        tokens[first][0] = committed[sequence][count - 1]
        with k.loop(0, drafted) as i:
            entry[2 + committed.width + i] = tokens[first + 1 + i][0] = k.let(drafts[sequence][i])
        with k.loop(first, first + drafted + 1) as row:
            scored[row][Scored.ROW], scored[row][Scored.MASKED] = row, 0
        add_chain(k, rows, total, sequence, fields[Outcome.ANCHOR], drafted + 1)
        log[sequence][0] = own[SequenceField.ROUND] = done + 1
        own[SequenceField.FIRST_ROW] = own[SequenceField.FIRST_SCORED] = first
        own[SequenceField.ROW_COUNT] = own[SequenceField.SCORED_COUNT] = drafted + 1
        own[SequenceField.TOKENS_LEFT] = own[SequenceField.TOKENS_LEFT] - count
        own[SequenceField.ABSORBED] = fields[Outcome.ABSORBED]
        goes_on.set(select(fields[Outcome.DRAFT_STEPS] < 0, 0, goes_on.peek()))
    rows.set_count(total.get() * goes_on.get())
    scored.set_count(total.get() * goes_on.get())
    sequences.set_count(live * goes_on.get())
