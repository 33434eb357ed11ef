"""Marks some of a test's parameters `slow`."""

import os

import pytest

beyond_ci = pytest.mark.skipif(
    "1" not in (os.environ.get("SPECC_TEST_ALL"), os.environ.get("SPECC_TEST_GPU")),
    reason="only `make test-all` and `make test-gpu` have time for it",
)


def in_tiers(cases, quick=None, slow=None):
    """By default the first case is quick and the others slow. Only `make test-all` runs those in neither."""
    cases = list(cases)

    def marks(case):
        if case in (cases[:1] if quick is None else quick):
            return []
        return [pytest.mark.slow] if slow is None or case in slow else [pytest.mark.slow, beyond_ci]

    return [pytest.param(*each if isinstance(each, tuple) else [each], marks=marks(each)) for each in cases]
