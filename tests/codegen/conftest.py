from contextlib import nullcontext

import pytest
from arm import running
from back_ends import GPU_BACKENDS

from specc.codegen.tvm.isa import ISAS


@pytest.fixture
def kind(request):
    """Skips what this machine cannot run. Give it its values with `indirect`."""
    if request.param in GPU_BACKENDS:
        pytest.importorskip(request.param)
        request.getfixturevalue("gpu")
    with running(request.param) if request.param in ISAS else nullcontext():
        yield request.param
