"""The rules for ATen's ops, a file for each kind. Importing them fills the tables in `translation.py`."""

from specc.frontend.incremental.aten import (  # noqa: F401
    attending,
    complex_numbers,
    layout,
    pointwise,
    products,
    recurrent,
    reductions,
    selection,
    shifts,
)
