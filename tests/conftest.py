import pytest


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


@pytest.fixture(scope="session")
def captured_targets():
    return {}


@pytest.fixture
def capture_once(captured_targets, monkeypatch):
    """Export takes most of a compile, and many drafters share a target."""
    from specc import compiler

    capture = compiler.capture_model

    def cached(model, name):
        if name not in captured_targets:
            captured_targets[name] = capture(model, name)
        return captured_targets[name]

    monkeypatch.setattr(compiler, "capture_model", cached)
