"""Rewrites for a GPU, where a launch costs more than the work of a small kernel.

They come after the last pass, and give calls further arguments that only Triton's writers know.
"""

from functools import partial

from specc.codegen.triton.fusions import attention, launches, matmuls, picks
from specc.ir.graph import remove_dead_nodes
from specc.ir.program import Program


def fuse(program: Program, architecture: str) -> None:
    for graph in program.entries.values():
        for rewrite in (
            matmuls.fold_norms,
            attention.fold_rotations,
            partial(attention.plan_once, architecture=architecture),
            attention.move_all_caches_at_once,
            picks.pick_blocks_ahead,
            picks.share_step_kernels,
            picks.pick_from_tiles,
            matmuls.narrow_operands,
        ):
            rewrite(graph)
            remove_dead_nodes(graph)
        launches.merge_row_kernels(graph)
