"""`torch.equal` on finite values compares every bit but the sign of zero."""

from types import SimpleNamespace

import gguf
import pytest
import torch
from gguf_blocks import TYPES, random_matrix

from specc import SpeccError
from specc.frontend.sources.gguf.blocks import prequantized
from specc.ir.schemes import scheme_of


@pytest.mark.parametrize("name", TYPES)
def test_blocks_have_the_values_of_the_library(name):
    matrix, expected = random_matrix(name, 37, 768)
    assert torch.equal(matrix.decode(0, 37), expected)
    assert torch.equal(matrix.decode(5, 6), expected[5:6])
    assert scheme_of(matrix.scheme.name) == matrix.scheme
    rows = matrix.read(0, 37)
    assert int(rows.codes.max()) < (len(matrix.scheme.table) or 2**matrix.scheme.bits)
    for field, numbers in zip(matrix.scheme.fields, rows.numbers, strict=True):
        assert numbers.is_floating_point() or int(numbers.max()) < 2**field.bits


@pytest.mark.parametrize(
    ("name", "values"), [("Q1_0", [-1.5, -1.5, 1.5, -1.5, -1.5, 1.5, 1.5, 1.5]), ("Q2_0", [-1.5, 0, 1.5, 3])]
)
def test_types_that_are_newer_than_the_library(name, values):
    block = torch.tensor([[0x00, 0x3E] + [0b11100100] * 16], dtype=torch.uint8)
    matrix = prequantized(SimpleNamespace(name=name), (1, 16 * len(values)), lambda *_: block)
    assert matrix.decode(0, 1).tolist() == [values * 16]


@pytest.mark.parametrize(
    ("name", "width", "says"), [("Q8_K", 256, "Q8_K is not"), ("Q4_K", 576, "rows of 576")]
)
def test_what_cannot_be_read_is_refused(name, width, says):
    with pytest.raises(SpeccError, match=says):
        prequantized(gguf.GGMLQuantizationType[name], (1, width), None)
