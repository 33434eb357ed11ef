import pytest

from specc.codegen.tvm.isa import ISAS
from specc.runtime.executors.machine import cpu_features

_GPU_BACKENDS = [pytest.param(each, marks=pytest.mark.gpu) for each in ("triton", "tvm")]


def _available(request):
    if request.param not in ISAS:
        pytest.importorskip(request.param)
        request.getfixturevalue("gpu")
    elif not cpu_features().issuperset(ISAS[request.param].features):
        pytest.skip(f"this CPU lacks {request.param}")
    return request.param


@pytest.fixture(params=[*ISAS, *_GPU_BACKENDS])
def isa(request):
    """An instruction set, or a GPU back end."""
    return _available(request)


@pytest.fixture(params=["portable", *_GPU_BACKENDS])
def backend(request):
    """For kernels that are alike in every instruction set."""
    return _available(request)
