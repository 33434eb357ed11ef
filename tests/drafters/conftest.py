import pytest
from drafter_kit import changed_copy

from specc.drafters.reading import read_released


@pytest.fixture
def read(tmp_path):
    """Reads a fixture's drafter, after some changes."""

    def drafter(name, **changes):
        return read_released(changed_copy(name, tmp_path / str(len(list(tmp_path.iterdir()))), **changes))

    return drafter
