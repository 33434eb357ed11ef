"""Sinks, biases, chunks, and values that are narrower than their keys, wider, or inside them."""

from dataclasses import replace

import numpy as np
import pytest
from back_ends import OWN_ISA, on
from case_kit import assert_as_defined
from graphs import Builder
from model_cases import attending
from round_cases import moving

from specc.ir.attention import KvHeads, Reach

SINKS = {"sinks": ("rows", {"sinks": True})}
# The tree's branches cross from one chunk into the next.
EVERYTHING = {
    "chunks": (
        "rows",
        {"sinks": True, "alibi": True, "relative": 3, "softcap": 2.0, "reach": Reach(chunk=31)},
    ),
}
CASES = {
    "wide values": (KvHeads(2, 10, 70), 2, EVERYTHING),
    # A GPU divides so many query heads among several blocks.
    "values in keys": (KvHeads(1, 43, 37, values_in_keys=True), 18, SINKS),
}


def with_few_sequences(made):
    """An emulated GPU is slow."""
    return replace(made, batch=lambda sequences: made.batch(min(sequences, 3)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [on(kind, name, slow=True) for kind in (OWN_ISA, "triton", "tvm") for name in CASES],
    indirect=["kind"],
)
def test_the_kernels_match_the_definitions(name, kind):
    (heads, group, variants), generator = CASES[name], np.random.default_rng(0)
    made = attending(Builder(), generator, heads, group, "float32", variants)
    assert_as_defined(with_few_sequences(made), kind)
    if kind == OWN_ISA:  # a GPU moves a slot whole, whatever is in it
        assert_as_defined(moving(Builder(), generator, heads), kind)
