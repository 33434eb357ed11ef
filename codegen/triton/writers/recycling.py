"""The kernels that teach the draft table."""

from specc.codegen.plan.gpu import Grid
from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.writers.sampling import pass_sizes
from specc.ir.ops.round.recycling import ORDERS
from specc.runtime.artifact.tables import ENTRY_WIDTH, SequenceField

_OWNERS, _ROWS_AT_ONCE = 8, 64  # blocks for each order, and the rows that one hashes together


def entries_of(table: TritonMatrix) -> int:
    return table.width // (ORDERS * ENTRY_WIDTH)


@writes("likeliest_tokens")
def likeliest_tokens(
    s: KernelSource,
    tokens: TritonMatrix,
    shares: TritonMatrix,
    logits: TritonMatrix,
    scored: TritonMatrix,
    rows: TritonMatrix,
    sequences: TritonMatrix,
) -> None:
    block, warps = pass_sizes(s, logits)
    s.each_row(logits, warps=warps)
    s.write(f"sequence = common.field({rows}, tl.load({scored['row']}), common.SEQUENCE)")
    teaches = f"tl.load({sequences['sequence']} + {SequenceField.TEACHES.value})"
    s.call(
        "recycling.likeliest_tokens",
        tokens["row"],
        shares["row"],
        logits["row"],
        teaches,
        logits.width,
        block,
    )


@writes("recycle")
def recycle(
    s: KernelSource,
    table: TritonMatrix,
    likeliest: TritonMatrix,
    shares: TritonMatrix,
    scored: TritonMatrix,
    rows: TritonMatrix,
    tokens: TritonMatrix,
    history: TritonMatrix,
    page_table: TritonMatrix,
) -> None:
    s.kernel.grid, s.warps = Grid(ORDERS * _OWNERS, most=1), 1
    given = table, likeliest, shares, scored, scored.count, rows, tokens, history, page_table
    s.call(
        "recycling.recycle", *given, entries_of(table), shares.pitch, page_table.width, _OWNERS, _ROWS_AT_ONCE
    )
