"""Rewrites for a GPU, where a launch costs more than the work of a small kernel.

They come after the last pass, and give calls further arguments that only Triton's writers know.
"""

from collections.abc import Callable
from functools import partial

from torch.fx import Graph

from specc.codegen.triton.fusions import attention, launches, matmuls, picks
from specc.codegen.triton.tiles import Tuning
from specc.ir.graph import remove_dead_nodes
from specc.ir.program import Program


def fuse(program: Program, architecture: str, tuning: Tuning) -> None:
    always, is_asked = True, tuning.fuses
    rewrites: list[tuple[Callable[[Graph], None], bool]] = [
        (matmuls.fold_norms, is_asked),
        (attention.fold_head_norms, is_asked),
        (attention.rotate_into_cache, always),
        (partial(attention.plan_once, architecture=architecture, tuning=tuning), always),
        (attention.move_all_caches_at_once, is_asked),
        (picks.pick_blocks_ahead, is_asked),
        (picks.share_step_kernels, always),
        (picks.pick_from_tiles, always),
        (partial(matmuls.narrow_operands, only_for_codes=not is_asked), always),
    ]
    for graph in program.entries.values():
        for rewrite, runs in rewrites:
            if runs:
                rewrite(graph)
                remove_dead_nodes(graph)
        if is_asked:
            launches.merge_row_kernels(graph)
