"""Picks and log-probabilities."""

from collections.abc import Sequence

from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import RUN, blocks, power_of_two
from specc.codegen.triton.writers.matmul import best_of_runs

_MOST_BLOCKS = 256  # each needs scratch for two rows of logits


def pass_sizes(s: KernelSource, logits: TritonMatrix) -> tuple[int, int]:
    """Elements a pass takes at a time, and warps: never so many that two threads hold one element."""
    # 16 warps leave a thread 128 registers, which suffice only on sm_90.
    block = power_of_two(logits.width, 32, 4096 if s.architecture == "sm_90" else 2048)
    return block, max(block // 256, 1)


@writes("pick", follows=("find_rows",))
def pick(
    s: KernelSource,
    tokens: TritonMatrix,
    confidences: TritonMatrix,
    logits: TritonMatrix,
    rows: TritonMatrix,
    history: TritonMatrix,
    page_table: TritonMatrix,
    sequences: TritonMatrix,
    sampling: TritonMatrix,
    bias_ids: TritonMatrix,
    bias_values: TritonMatrix,
    end_ids: TritonMatrix,
    scored: TritonMatrix | None,
    masks: TritonMatrix | None,
    follows_head: bool = False,
    is_ahead: bool = False,
    ahead: Sequence[TritonMatrix] = (),
) -> None:
    """The last three are from `fusions/picks.py`. With `ahead`, the logits are those of a block's slots."""
    (block, warps), most = pass_sizes(s, logits), min(tokens.shape.capacity, _MOST_BLOCKS)
    s.each_row(tokens, warps=warps, most=most)
    s.write(
        f"work = {s.scratch('partials', 2 * most * logits.pitch)} + tl.program_id(0) * {2 * logits.pitch}"
    )
    tables = history, page_table, sequences, sampling, bias_ids, bias_values, end_ids

    def adjust(source: str, row: str, *masking: object) -> None:
        sizes = page_table.width, logits.width, logits.pitch, block
        s.call("sampling.adjust", "work", logits[source], rows, row, *tables, *masking, *sizes)

    def store(token: str, source: str, width: int, lanes: int) -> None:
        s.call("tl.store", tokens["row"], f"scores.if_finite({token}, {source}, {width}, {lanes})")

    if scored and masks:
        is_adjusted = f"sampling.is_adjusted(row, {scored}, {rows}, {sequences}, {sampling})"
        with s.block(f"if {is_adjusted if follows_head else True}:"):
            adjust("row", f"tl.load({scored['row']})", masks["row"], f"tl.load({scored['row']} + 1) != 0")
            store(f"scores.argmax(work, {logits.width}, {block})", logits["row"], logits.width, block)
        if follows_head:
            (peaks, ids), runs = best_of_runs(s, logits), blocks(logits.width, RUN)
            with s.block("else:"):
                own, lanes = f"{peaks} + row * {runs}", power_of_two(runs, 32, block)
                s.write(f"run = scores.argmax({own}, {runs}, {lanes})")
                store(f"tl.load({ids} + row * {runs} + run)", own, runs, lanes)
        s.call("tl.store", confidences["row"], 0.0)
        return
    s.write(f"sequence = common.field({rows}, row, common.SEQUENCE)")
    is_penalised, source = f"sampling.is_penalised({sampling['sequence']})", "row"
    if ahead:
        s.write(f"slot = tl.load({ahead[0]['row']})")
        with s.block(f"if (slot >= 0) & ~{is_penalised}:"):
            for ours, theirs in zip((tokens, confidences), ahead[1:], strict=True):
                ranks = f"tl.arange(0, {ours.width})"
                s.call("tl.store", f"{ours['row']} + {ranks}", f"tl.load({theirs['slot']} + {ranks})")
        source = "tl.maximum(slot, 0)"
    with s.block("else:" if ahead else f"if ~{is_penalised}:" if is_ahead else "if True:"):
        adjust(source, "row", rows, False)
        s.call(
            "sampling.draft",
            tokens["row"],
            confidences["row"],
            "work",
            sequences["sequence"],
            logits.width,
            block,
        )


@writes("logprobs", follows=("pick",))
def logprobs(
    s: KernelSource,
    values: TritonMatrix,
    ids: TritonMatrix,
    logits: TritonMatrix,
    picks: TritonMatrix,
    scored: TritonMatrix,
    rows: TritonMatrix,
    sequences: TritonMatrix,
) -> None:
    block, warps = pass_sizes(s, logits)
    s.each_row(logits, warps=warps)
    own = (each["row"] for each in (values, ids, logits, picks, scored))
    s.call("sampling.logprobs", *own, rows, sequences, logits.width, block)
