"""Marks some of a test's parameters `slow`."""

import pytest


def first_quick(first, *others):
    """`make test` runs the first, and `make test-slow` the others."""
    return [
        first,
        *(
            pytest.param(*each if isinstance(each, tuple) else [each], marks=pytest.mark.slow)
            for each in others
        ),
    ]
