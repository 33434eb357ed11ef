from pathlib import Path

import pytest
import scripted
import scripted_server
from server_kit import serving, write_artifact

import specc


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    return write_artifact(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="session")
def local(artifact):
    with specc.load(artifact, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def server(artifact):
    with serving(artifact) as running:
        yield running


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server with a key, two names and one allowed origin, over `scripted_server.Agent`."""
    path, defaults = tmp_path_factory.mktemp("scripted") / "agent", {"temperature": 0.6, "top_k": 20}
    scripted.write_artifact(path, template=scripted_server.TEMPLATE, context=2048, sampling_defaults=defaults)
    flags = "--api-key sesame --name tiny --name other --generation-config --cors-origin https://app.example/"
    run = f"import runpy, sys; sys.path.append({str(Path(scripted.__file__).parent)!r})"
    start = "-c", f"{run}; runpy.run_path({scripted_server.__file__!r}, run_name='__main__')"
    with serving(path, *flags.split(), key="sesame", start=start) as running:
        yield running
