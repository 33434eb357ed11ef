"""The kernels that collect candidates and choose the drafts."""

from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import power_of_two
from specc.codegen.triton.writers.bookkeeping import match_block
from specc.codegen.triton.writers.recycling import entries_of
from specc.codegen.triton.writers.rowwise import each_element
from specc.ir.ops.round.trees import PER_STEP, RECALLED
from specc.runtime.artifact.tables import SequenceField


@writes("no_candidates")
def no_candidates(
    s: KernelSource, candidates: TritonMatrix, chances: TritonMatrix, outcome: TritonMatrix, steps: int
) -> None:
    each_element(s, outcome, candidates.width)
    for each in (candidates, chances):
        s.call("tl.store", f"{each['row']} + columns", 0, "mask")


@writes("step_rows", launch_number=6)
def step_rows(
    s: KernelSource,
    rows: TritonMatrix,
    history: TritonMatrix,
    outcome: TritonMatrix,
    candidates: TritonMatrix,
    chances: TritonMatrix,
    page_table: TritonMatrix,
    sampling: TritonMatrix,
    step: TritonMatrix,
    lanes: int,
) -> None:
    s.one_block()
    own = (
        each[f"tl.arange(0, {power_of_two(outcome.shape.capacity)})"]
        for each in (candidates, chances, page_table, sampling)
    )
    s.call(
        "trees.step_rows",
        rows,
        rows.count,
        history,
        outcome,
        outcome.live,
        *own,
        step,
        candidates.width // PER_STEP,
        lanes,
    )


@writes("append_candidates", follows=("pick",), launch_number=8)
def append_candidates(
    s: KernelSource,
    outcome: TritonMatrix,
    candidates: TritonMatrix,
    chances: TritonMatrix,
    rows: TritonMatrix,
    tokens: TritonMatrix,
    probabilities: TritonMatrix,
    confidences: TritonMatrix,
    sampling: TritonMatrix,
    step: TritonMatrix,
    absorbed: bool,
) -> None:
    s.each_row(rows, warps=1)
    s.write(f"sequence = common.field({rows}, row, common.SEQUENCE)")
    own = [each["sequence"] for each in (outcome, candidates, chances, sampling)]
    own += [each["row"] for each in (rows, tokens, probabilities, confidences)]
    s.call("trees.append_candidates", *own, step, tokens.width, absorbed)


@writes("grow_tree")
def grow_tree(
    s: KernelSource,
    drafts: TritonMatrix,
    parents: TritonMatrix,
    confidences: TritonMatrix,
    origins: TritonMatrix,
    outcome: TritonMatrix,
    candidates: TritonMatrix,
    chances: TritonMatrix,
    history: TritonMatrix,
    page_table: TritonMatrix,
    sequences: TritonMatrix,
    sampling: TritonMatrix,
    most: int,
    table: TritonMatrix,
) -> None:
    nodes = power_of_two(candidates.width + most * (2 + RECALLED))
    s.each_row(outcome, warps=power_of_two(nodes // 64, 4, 16))
    tables = (drafts, parents, confidences, origins, outcome, candidates, chances, page_table, sampling)
    size = f"tl.load({sequences['row']} + {SequenceField.TREE_SIZE.value})"
    sizes = entries_of(table), candidates.width, most, nodes, match_block(page_table)
    s.call("trees.grow_tree", *(each["row"] for each in tables), history, table, size, *sizes)
