"""Turns a whole-sequence ATen graph into one over any rows, with a paged cache."""

from specc.passes.incremental.positions import longest_length
from specc.passes.incremental.residual import residual_stream
from specc.passes.incremental.site import Site
from specc.passes.incremental.translate import make_incremental

__all__ = ["Site", "longest_length", "make_incremental", "residual_stream"]
