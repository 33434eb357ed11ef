import gc
import importlib.util
import os

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has one core

gc.set_threshold(50_000)  # with torch and transformers loaded, each full collection is slow

ON_A_GPU = os.environ.get("SPECC_TEST_GPU") == "1"
if not ON_A_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """The workers of one run share their captures and kernels, and so do runs with one SPECC_TEST_CACHE."""
    base = tmp_path_factory.getbasetemp()
    own = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["SPECC_CACHE"] = os.environ.get("SPECC_TEST_CACHE", str(own))
    os.environ.pop("SPECC_CACHE_GB", None)


@pytest.fixture(scope="session", autouse=True)
def _one_thread_by_default():
    """Each worker has one core. A test of threads asks for them."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            patch.setattr("specc.runtime.loading.usable_cores", lambda: 1)
        yield


@pytest.fixture(scope="session")
def _emulator(tmp_path_factory):
    from emulator import Emulator

    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulator(_emulator, monkeypatch):
    if ON_A_GPU:
        pytest.skip("this watches an emulated GPU")
    _emulator.install(monkeypatch)
    # Slow under emulation, where tests/gpu compares trees with the reference back end anyway.
    monkeypatch.setattr("specc.compiler.check.Check.speculation", lambda *_: None)
    return _emulator


@pytest.fixture
def gpu(request, monkeypatch):
    """A real one for `make test-gpu`, and otherwise the emulator, which it returns."""
    if tuning := os.environ.get("SPECC_TEST_TUNING"):
        monkeypatch.setattr("specc.codegen.triton.tiles.DEFAULT_TUNING", tuning)
    return None if ON_A_GPU else request.getfixturevalue("emulator")


@pytest.fixture(params=[pytest.param(each, marks=pytest.mark.gpu) for each in ("triton", "tvm")])
def gpu_backend(request, gpu):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return request.param


@pytest.fixture(scope="session")
def target():
    from kit import tiny

    return tiny()


@pytest.fixture(scope="session")
def self_drafting(target):
    """Every draft is accepted."""
    import specc

    with specc.compile(target, draft=target, max_draft_tokens=5) as model:
        yield model


@pytest.fixture(scope="session")
def near_miss():
    """A drafter that is right about half of the time."""
    import torch
    from kit import tiny

    drafter = tiny()
    with torch.no_grad():
        for parameter in drafter.parameters():
            parameter += 0.015 * torch.randn_like(parameter)
    return drafter


@pytest.fixture(scope="session")
def half_right(target, near_miss):
    import specc

    with specc.compile(target, draft=near_miss, max_draft_tokens=5) as model:
        yield model


@pytest.fixture
def no_probe(monkeypatch):
    """It is slow on the reference back end and under emulation."""
    monkeypatch.setattr("specc.compiler.phases.artifact.probe", lambda *_: None)
