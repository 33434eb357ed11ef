import pytest
from back_ends import GPU_BACKENDS

from specc.codegen.tvm.isa import ISAS
from specc.runtime.executors.machine import cpu_features


@pytest.fixture
def kind(request):
    """Skips what this machine cannot run. Give it its values with `indirect`."""
    if request.param in GPU_BACKENDS:
        pytest.importorskip(request.param)
        request.getfixturevalue("gpu")
    elif request.param in ISAS and not cpu_features().issuperset(ISAS[request.param].features):
        pytest.skip(f"this CPU lacks {request.param}")
    return request.param
