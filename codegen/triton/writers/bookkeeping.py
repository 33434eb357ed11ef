"""The small kernels that accept drafts and lay out rows."""

from specc.codegen.triton.source import Matrix, Source, writes
from specc.codegen.triton.tiles import power_of_two
from specc.codegen.triton.writers.rowwise import each_element
from specc.ir.ops.looping import entry_width


def _token_at(history: Matrix, rows: Matrix, page_table: Matrix, offset: int) -> str:
    return f"bookkeeping.token_at({history}, {page_table}, {rows}, row, {offset}, {page_table.width})"


@writes("record")
def record(s: Source, history: Matrix, tokens: Matrix, rows: Matrix, page_table: Matrix, offset: int) -> None:
    s.each_row(rows, warps=1)
    s.call("tl.store", _token_at(history, rows, page_table, offset), f"tl.load({tokens['row']})")


@writes("read_history")
def read_history(
    s: Source, out: Matrix, history: Matrix, rows: Matrix, page_table: Matrix, offset: int
) -> None:
    s.each_row(rows, warps=1)
    s.call("tl.store", out["row"], f"tl.load({_token_at(history, rows, page_table, offset)})")


@writes("accept")
def accept(
    s: Source,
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
def misplaced_rows(s: Source, moves: Matrix, rows: Matrix, outcome: Matrix) -> None:
    s.one_block()
    s.call("bookkeeping.misplaced_rows", moves, moves.count, rows, outcome, outcome.live)


@writes("accepted_rows")
def accepted_rows(s: Source, accepted: Matrix, origins: Matrix, outcome: Matrix, rows: Matrix) -> None:
    s.one_block()
    s.call("bookkeeping.accepted_rows", accepted, accepted.count, origins, outcome, outcome.live, rows)


@writes("unread_rows")
def unread_rows(s: Source, rows: Matrix, outcome: Matrix, capacity: int) -> None:
    s.one_block()
    s.call("bookkeeping.unread_rows", rows, rows.count, outcome, outcome.live, capacity)


@writes("block_rows")
def block_rows(
    s: Source,
    rows: Matrix,
    tokens: Matrix,
    outcome: Matrix,
    history: Matrix,
    pages: Matrix,
    most: int,
    spare: int,
    filler: int,
) -> None:
    s.one_block()
    operands = (rows, rows.count, tokens, outcome, outcome.live, history, pages)
    s.call("bookkeeping.block_rows", *operands, pages.width, spare, filler, power_of_two(most + spare))


@writes("extended_rows")
def extended_rows(s: Source, rows: Matrix, accepted: Matrix, outcome: Matrix, most: int) -> None:
    s.one_block()
    s.call("bookkeeping.extended_rows", rows, rows.count, accepted, accepted.count, outcome, outcome.live)


@writes("shifted_rows")
def shifted_rows(s: Source, shifted: Matrix, rows: Matrix, offset: int) -> None:
    each_element(s, rows, rows.width)
    shift = f"tl.where((columns == common.POSITION) | (columns == common.SLOT), {offset}, 0)"
    s.call("tl.store", f"{shifted['row']} + columns", f"{rows.load('row')} + {shift}", "mask")


@writes("find_rows")
def find_rows(s: Source, found: Matrix, wanted: Matrix, among: Matrix, offset: int) -> None:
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


def match_block(page_table: Matrix) -> int:
    return power_of_two(32 * page_table.width, most=2048)


@writes("match_history")
def match_history(
    s: Source, tokens: Matrix, confidences: Matrix, history: Matrix, rows: Matrix, page_table: Matrix
) -> None:
    s.each_row(rows, warps=8)
    operands = (tokens["row"], confidences["row"], history, rows, "row", page_table)
    s.call("bookkeeping.match_history", *operands, page_table.width, match_block(page_table))


@writes("advance")
def advance(
    s: Source,
    rows: Matrix,
    tokens: Matrix,
    scored: Matrix,
    sequences: Matrix,
    log: Matrix,
    outcome: Matrix,
    committed: Matrix,
    drafts: Matrix,
) -> None:
    s.one_block()
    tables = (rows, rows.count, tokens, scored, scored.count, sequences, sequences.count, sequences.live)
    sizes = (drafts.width, log.width, entry_width(drafts.width), power_of_two(committed.width))
    s.call("looping.advance", *tables, log, outcome, committed, drafts, *sizes)
