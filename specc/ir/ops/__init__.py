"""The `specc` ops."""

from specc.ir.ops.model.cache import attention, move_entries, read_history, record, write_cache
from specc.ir.ops.model.hashing import hash_ids
from specc.ir.ops.model.recurrent import convolve, scan
from specc.ir.ops.model.routing import convert, put_columns, routed_linear, spread, take_columns, top_k
from specc.ir.ops.model.rowwise import (
    concat,
    gather_columns,
    gather_rows,
    linear,
    lookup,
    norm,
    pointwise,
    reduce,
    rope,
    slice_columns,
    take_rows,
    take_rows_or,
)
from specc.ir.ops.round.acceptance import accept, misplaced_rows
from specc.ir.ops.round.composites import head_and_pick, pick_among
from specc.ir.ops.round.drafting import chain_rows, find_rows, match_history, shifted_rows
from specc.ir.ops.round.looping import advance
from specc.ir.ops.round.recycling import likeliest_tokens, recycle
from specc.ir.ops.round.sampling import logprobs, pick
from specc.ir.ops.round.trees import append_candidates, grow_tree, no_candidates, step_rows

__all__ = [
    "accept",
    "advance",
    "append_candidates",
    "attention",
    "chain_rows",
    "concat",
    "convert",
    "convolve",
    "find_rows",
    "gather_columns",
    "gather_rows",
    "grow_tree",
    "hash_ids",
    "head_and_pick",
    "likeliest_tokens",
    "linear",
    "logprobs",
    "lookup",
    "match_history",
    "misplaced_rows",
    "move_entries",
    "no_candidates",
    "norm",
    "pick",
    "pick_among",
    "pointwise",
    "put_columns",
    "read_history",
    "record",
    "recycle",
    "reduce",
    "rope",
    "routed_linear",
    "scan",
    "shifted_rows",
    "slice_columns",
    "spread",
    "step_rows",
    "take_columns",
    "take_rows",
    "take_rows_or",
    "top_k",
    "write_cache",
]
