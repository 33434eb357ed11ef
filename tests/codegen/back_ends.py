"""Values for the `kind` fixture: an instruction set, a GPU back end, or "torch"."""

import pytest

from specc.codegen.tvm.isa import best_isa
from specc.runtime.executors.machine import cpu_features

GPU_BACKENDS = ("triton", "tvm")
OWN_ISA = best_isa(cpu_features()).name


def on(kind, *others, slow=False):
    """Parameters for a test whose last is `kind`."""
    return pytest.param(
        *others, kind, marks=[pytest.mark.gpu] * (kind in GPU_BACKENDS) + [pytest.mark.slow] * slow
    )
