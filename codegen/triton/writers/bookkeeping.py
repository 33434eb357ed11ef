"""The small kernels that accept drafts and lay out rows."""

from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import power_of_two
from specc.codegen.triton.writers.rowwise import each_element
from specc.ir.ops.round.drafting import Span
from specc.ir.ops.round.looping import entry_width


def _token_at(history: TritonMatrix, rows: TritonMatrix, page_table: TritonMatrix, offset: int) -> str:
    return f"bookkeeping.token_at({history}, {page_table}, {rows}, row, {offset}, {page_table.width})"


@writes("record")
def record(
    s: KernelSource,
    history: TritonMatrix,
    tokens: TritonMatrix,
    rows: TritonMatrix,
    page_table: TritonMatrix,
    offset: int,
) -> None:
    s.each_row(rows, warps=1)
    s.call("tl.store", _token_at(history, rows, page_table, offset), f"tl.load({tokens['row']})")


@writes("read_history")
def read_history(
    s: KernelSource,
    out: TritonMatrix,
    history: TritonMatrix,
    rows: TritonMatrix,
    page_table: TritonMatrix,
    offset: int,
) -> None:
    s.each_row(rows, warps=1)
    s.call("tl.store", out["row"], f"tl.load({_token_at(history, rows, page_table, offset)})")


@writes("accept")
def accept(
    s: KernelSource,
    outcome: TritonMatrix,
    committed: TritonMatrix,
    sources: TritonMatrix,
    history: TritonMatrix,
    picks: TritonMatrix,
    tokens: TritonMatrix,
    rows: TritonMatrix,
    page_table: TritonMatrix,
    sequences: TritonMatrix,
    end_ids: TritonMatrix,
    most: int,
) -> None:
    s.each_row(sequences, warps=1)
    results, own = (
        [each["row"] for each in group]
        for group in ((outcome, committed, sources), (page_table, sequences, end_ids))
    )
    s.call(
        "bookkeeping.accept",
        *results,
        history,
        picks,
        tokens,
        rows,
        *own,
        most,
    )


@writes("misplaced_rows")
def misplaced_rows(s: KernelSource, moves: TritonMatrix, rows: TritonMatrix, outcome: TritonMatrix) -> None:
    s.one_block()
    s.call("bookkeeping.misplaced_rows", moves, moves.count, rows, outcome, outcome.live)


@writes("chain_rows")
def chain_rows(
    s: KernelSource,
    chains: TritonMatrix,
    inputs: TritonMatrix,
    outcome: TritonMatrix,
    rows: TritonMatrix,
    history: TritonMatrix,
    page_table: TritonMatrix,
    span: Span,
    capacity: int,
) -> None:
    s.one_block()
    operands = chains, chains.count, inputs, outcome, outcome.live, rows, history, page_table
    constants = page_table.width, capacity, repr(span.start), span.extra, span.drafts, span.filler
    s.call("bookkeeping.chain_rows", *operands, *constants)


@writes("shifted_rows")
def shifted_rows(s: KernelSource, shifted: TritonMatrix, rows: TritonMatrix, offset: int) -> None:
    each_element(s, rows, rows.width)
    shift = f"tl.where((columns == common.POSITION) | (columns == common.SLOT), {offset}, 0)"
    s.call("tl.store", f"{shifted['row']} + columns", f"{rows.load('row')} + {shift}", "mask")


@writes("find_rows")
def find_rows(
    s: KernelSource, found: TritonMatrix, wanted: TritonMatrix, among: TritonMatrix, offset: int
) -> None:
    s.each_row(wanted)
    s.call(
        "found = bookkeeping.find_row",
        wanted,
        "row",
        among,
        among.count,
        offset,
        power_of_two(among.shape.capacity, most=512),
    )
    s.call("tl.store", found["row"], "found")


def match_block(page_table: TritonMatrix) -> int:
    return power_of_two(32 * page_table.width, most=2048)


@writes("match_history")
def match_history(
    s: KernelSource,
    tokens: TritonMatrix,
    confidences: TritonMatrix,
    history: TritonMatrix,
    rows: TritonMatrix,
    page_table: TritonMatrix,
) -> None:
    s.each_row(rows, warps=8)
    operands = (tokens["row"], confidences["row"], history, rows, "row", page_table)
    s.call("bookkeeping.match_history", *operands, page_table.width, match_block(page_table))


@writes("advance")
def advance(
    s: KernelSource,
    rows: TritonMatrix,
    tokens: TritonMatrix,
    scored: TritonMatrix,
    sequences: TritonMatrix,
    log: TritonMatrix,
    outcome: TritonMatrix,
    committed: TritonMatrix,
    drafts: TritonMatrix,
) -> None:
    s.one_block()
    tables = (rows, rows.count, tokens, scored, scored.count, sequences, sequences.count, sequences.live)
    sizes = (drafts.width, log.width, entry_width(drafts.width), power_of_two(committed.width))
    s.call("looping.advance", *tables, log, outcome, committed, drafts, *sizes)
