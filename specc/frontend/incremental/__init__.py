"""Turns a whole-sequence ATen graph into one over any rows, with a paged cache."""

from specc.frontend.incremental.indexers import refuse_sparse_lengths
from specc.frontend.incremental.positions import longest_length
from specc.frontend.incremental.residual import residual_stream
from specc.frontend.incremental.site import Site
from specc.frontend.incremental.translate import make_incremental, refuse_sequence_ops

__all__ = [
    "Site",
    "longest_length",
    "make_incremental",
    "refuse_sequence_ops",
    "refuse_sparse_lengths",
    "residual_stream",
]
