"""The order in which passes run."""

from specc.passes.fold_epilogues import fold_into_linear, fold_into_norm
from specc.passes.fuse_pointwise import fuse_pointwise
from specc.passes.merge_projections import merge_projections
from specc.passes.raise_norm import raise_norm
from specc.passes.raise_rope import raise_rope
from specc.passes.select_rows_early import select_rows_early
from specc.passes.share_duplicates import share_duplicates

# Raising reads single ops, which fusing hides.
_RAISE = (share_duplicates, raise_norm, raise_rope)
_FUSE = (fuse_pointwise, fold_into_linear, fold_into_norm, merge_projections)

# Once on each captured graph. Every entry point then holds a copy of the same arithmetic.
MODEL_PASSES = (*_RAISE, *_FUSE)
# On the stages of a round. These must preserve bits, or speculation could change the tokens.
STAGE_PASSES = (share_duplicates, select_rows_early)
