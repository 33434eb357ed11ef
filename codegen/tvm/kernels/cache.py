"""Writing and moving paged state. References: ops.cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from specc.codegen.tvm.builder import Expr, Pointer, differs, div, larger, mod, select
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.kv_pages import pages_of
from specc.ir import ops
from specc.ir.attention import KvHeads
from specc.ir.types import PAGE_SIZE
from specc.runtime.artifact.tables import Move, Row


@kernel(ops.write_cache)
def write_cache(
    k: Kernel,
    cache: Matrix,
    keys: Matrix,
    values: Matrix | None,
    rows: Matrix,
    page_table: Matrix,
    heads: KvHeads,
) -> None:
    """By head first, as attention is split, so that the core that reads a new entry mostly wrote it."""
    count = rows.count
    with k.split(heads.count * count) as item:
        head, row = k.let(div(item, count)), k.let(mod(item, count))
        pages = pages_of(k, cache, page_table[rows[row][Row.SEQUENCE]], heads, head)
        key = keys[row] + head * heads.key_width
        pages.write(rows[row][Row.SLOT], key, values[row] + head * heads.value_width if values else key)


@kernel(ops.move_entries)
def move_entries(k: Kernel, cache: Matrix, moves: Matrix, page_table: Matrix, heads: KvHeads) -> None:
    with k.split(heads.count) as head, k.loop(0, moves.count) as move:
        pages = pages_of(k, cache, page_table[moves[move][Move.SEQUENCE]], heads, head)
        pages.move(moves[move][Move.SOURCE], moves[move][Move.DESTINATION])


def token_at(history: Matrix, pages: Pointer, slot: Expr) -> Pointer:
    return history[pages[div(slot, PAGE_SIZE)]] + mod(slot, PAGE_SIZE)


def _row_token(history: Matrix, row: Pointer, page_table: Matrix, offset: int) -> Pointer:
    return token_at(history, page_table[row[Row.SEQUENCE]], row[Row.SLOT] + offset)


def branch_tokens(k: Kernel, history: Matrix, rows: Matrix, page_table: Matrix, row: Expr) -> Pointer:
    """Scratch that holds the token at each position up to the row's own, along its branch."""
    text, pages = k.private(page_table.width * PAGE_SIZE, "int32"), page_table[rows[row][Row.SEQUENCE]]
    with off_the_trunk(k, rows, row) as ancestor:
        text[rows[ancestor][Row.POSITION]] = token_at(history, pages, rows[ancestor][Row.SLOT])[0]
    with k.each(trunk_length(k, rows, row)) as position:
        text[position] = token_at(history, pages, position)[0]
    return text


@contextmanager
def off_the_trunk(k: Kernel, rows: Matrix, row: Expr) -> Iterator[Expr]:
    """The row and its ancestors, newest first, for as long as their slots are not their positions."""
    current, is_off = k.cell(row), k.cell(rows[row][Row.SLOT] - rows[row][Row.POSITION])
    with k.repeat_while(differs(is_off.peek(), 0)):
        yield current.get()
        parent = rows[current.get()][Row.PARENT]
        current.set(parent)
        above = rows[k.let(larger(parent, 0))]
        is_off.set(select(parent < 0, 0, above[Row.SLOT] - above[Row.POSITION]))


def trunk_length(k: Kernel, rows: Matrix, row: Expr) -> Expr:
    """How many positions of the row's branch lie in their own slots."""
    length = k.cell(rows[row][Row.POSITION] + 1)
    with off_the_trunk(k, rows, row):
        length.add(-1)
    return length.get()


@kernel(ops.record, serial=True)
def record(k: Kernel, history: Matrix, tokens: Matrix, rows: Matrix, page_table: Matrix, offset: int) -> None:
    with k.loop(0, rows.count) as row:
        _row_token(history, rows[row], page_table, offset)[0] = tokens[row][0]


@kernel(ops.read_history, serial=True)
def read_history(
    k: Kernel, out: Matrix, history: Matrix, rows: Matrix, page_table: Matrix, offset: int
) -> None:
    with k.loop(0, rows.count) as row:
        out[row][0] = _row_token(history, rows[row], page_table, offset)[0]
