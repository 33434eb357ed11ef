import pytest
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
