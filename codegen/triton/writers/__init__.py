"""For each kind of call, the choice of tiles and the few lines that tie the kernels' parts to its shapes."""

from specc.codegen.triton.writers import (
    bookkeeping,
    cache,
    hashing,
    matmul,
    merged,
    recurrent,
    recycling,
    routing,
    rowwise,
    sampling,
    trees,
)

__all__ = [
    "bookkeeping",
    "cache",
    "hashing",
    "matmul",
    "merged",
    "recurrent",
    "recycling",
    "routing",
    "rowwise",
    "sampling",
    "trees",
]
