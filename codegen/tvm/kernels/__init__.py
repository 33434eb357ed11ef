"""CPU kernels. Each reduces in a fixed order, so a row's bits never depend on its neighbours."""

from specc.codegen.tvm.kernels import (
    acceptance,
    attention,
    cache,
    composites,
    drafting,
    hashing,
    looping,
    matmul,
    recurrent,
    recycling,
    routing,
    rowwise,
    sampling,
    trees,
)

__all__ = [
    "acceptance",
    "attention",
    "cache",
    "composites",
    "drafting",
    "hashing",
    "looping",
    "matmul",
    "recurrent",
    "recycling",
    "routing",
    "rowwise",
    "sampling",
    "trees",
]
