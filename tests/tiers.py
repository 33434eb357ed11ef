"""Marks some of a test's parameters `slow`."""

import os

import pytest

beyond_ci = pytest.mark.skipif(
    "1" not in (os.environ.get("SPECC_TEST_ALL"), os.environ.get("SPECC_TEST_GPU")),
    reason="only `make test-all` and `make test-gpu` have time for it",
)


def in_tiers(cases, quick, slow):
    """Only `make test-all` runs the cases that are in neither list."""
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(quick, ())
    return [pytest.param(each, marks=marks.get(each, [pytest.mark.slow, beyond_ci])) for each in cases]


def first_quick(first, *others):
    """`make test` runs the first, and `make test-slow` the others."""
    return [
        first,
        *(
            pytest.param(*each if isinstance(each, tuple) else [each], marks=pytest.mark.slow)
            for each in others
        ),
    ]
