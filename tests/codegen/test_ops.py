"""Every op against its definition, on every back end, at 1 and 32 sequences."""

import model_cases  # noqa: F401  (fills CASES)
import pytest
import recurrent_cases  # noqa: F401
import round_cases  # noqa: F401
from back_ends import GPU_BACKENDS, OWN_ISA, on
from case_kit import CASES, TWINS, assert_as_defined, batches, built, by_definition

from specc.ir.errors import CompileError
from specc.ir.op import OPS


def ops_without_a_case(names, sequences):
    cases = [built(name) for name in names]
    runs = (by_definition(made, given) for made in cases for given in batches(made)[sequences])
    return {*OPS.values()}.difference(*(exercised for _, exercised in runs))


@pytest.mark.parametrize("sequences", [1, 32])
def test_every_op_has_a_case_that_gives_it_rows(sequences):
    assert ops_without_a_case(CASES, sequences) == set()


def test_an_op_without_a_case_is_found():
    assert OPS["rope"] in ops_without_a_case(["elementwise"], 1)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        on(kind, name, slow=kind != OWN_ISA and (kind != "torch" or name in TWINS))
        for name in CASES | TWINS
        # The variants of AVX-512 and of NEON differ only in matmuls, which test_matmuls.py runs on each.
        for kind in dict.fromkeys(("torch", OWN_ISA, "avx2", "neon", "portable", *GPU_BACKENDS))
    ],
    indirect=["kind"],
)
def test_kernels_match_the_definitions(name, kind):
    if kind in (made := built(name)).refused_by:
        with pytest.raises(CompileError, match="has no support"):
            assert_as_defined(made, kind)
    else:
        assert_as_defined(made, kind)
