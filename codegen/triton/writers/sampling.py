"""Picks, log-probabilities and top-k."""

from specc.codegen.gpu_plan import Grid
from specc.codegen.triton.source import Matrix, Source, blocks, power_of_two, writes
from specc.codegen.triton.writers.matmul import best_of_tiles, tile_columns

_MOST_BLOCKS = 64  # each needs scratch for two rows of logits


def _sizes(logits: Matrix) -> tuple[int, int]:
    """Elements a pass takes at a time, and warps: never so many that two threads hold one element."""
    block = power_of_two(logits.width, 32, 4096)
    return block, max(block // 256, 1)


@writes("pick")
def pick(
    s: Source,
    tokens: Matrix,
    confidences: Matrix,
    logits: Matrix,
    rows: Matrix,
    history: Matrix,
    page_table: Matrix,
    sequences: Matrix,
    sampling: Matrix,
    bias_ids: Matrix,
    bias_values: Matrix,
    end_ids: Matrix,
    scored: Matrix | None,
    masks: Matrix | None,
    follows_head: bool = False,
) -> None:
    (block, s.warps), most = _sizes(logits), min(logits.shape.capacity, _MOST_BLOCKS)
    s.kernel.grid = Grid(most=most)
    s.write(
        f"work = {s.scratch('partials', 2 * most * logits.pitch)} + tl.program_id(0) * {2 * logits.pitch}"
    )
    s.write(f"for i in range(tl.program_id(0), tl.load({logits.count}), tl.num_programs(0)):")
    row, masking = "i", f"{rows}, False"
    if scored and masks:
        row, masking = f"tl.load({scored['i']})", f"{masks['i']}, tl.load({scored['i']} + 1) != 0"
    tables = ", ".join(map(str, (history, page_table, sequences, sampling, bias_ids, bias_values, end_ids)))
    sizes = f"{page_table.width}, {logits.width}, {logits.pitch}, {block}"
    picking = f"token = sampling.pick(work, {logits['i']}, {rows}, {row}, {tables}, {masking}, {sizes})"
    if follows_head:
        (peaks, ids), tiles = best_of_tiles(s, logits), blocks(logits.width, tile_columns(logits.width))
        s.write(f"""
            if sampling.needs_logits(i, {scored}, {rows}, {sequences}, {sampling}):
                {picking}
            else:
                tile = scores.next_best({peaks} + i * {tiles}, float("inf"), -1, {tiles}, {block})
                token = tl.load({ids} + i * {tiles} + tile)
        """)
    else:
        s.write(picking)
    if scored:
        s.call("tl.store", tokens["i"], "token")
        s.call("tl.store", confidences["i"], 0.0)
    else:
        own = sequences[f"common.field({rows}, i, common.SEQUENCE)"]
        s.call("sampling.draft", tokens["i"], confidences["i"], "work", "token", own, logits.width, block)


@writes("logprobs")
def logprobs(
    s: Source,
    values: Matrix,
    ids: Matrix,
    logits: Matrix,
    picks: Matrix,
    scored: Matrix,
    rows: Matrix,
    sequences: Matrix,
) -> None:
    block, warps = _sizes(logits)
    s.each_row(logits, warps=warps)
    own = (each["row"] for each in (values, ids, logits, picks, scored))
    s.call("sampling.logprobs", *own, rows, sequences, logits.width, block)


@writes("top_k")
def top_k(s: Source, values: Matrix, columns: Matrix, x: Matrix, count: int) -> None:
    block, warps = _sizes(x)
    s.each_row(x, warps=warps)
    s.call("scores.rank", values["row"], columns["row"], x["row"], count, 0.0, x.width, block)
