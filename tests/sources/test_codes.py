"""The codes that are found behind a lazy matrix, against its values."""

import random

import pytest
import torch
from prequantized import BYTES, GROUPS, NIBBLES, random_matrix

from specc.ir.codes import alike_rows, codes_of, quick_to_read, stored_dtype, zero_rows
from specc.ir.lazy import lazy, read
from specc.ir.schemes import E2M1, OWN_SCHEMES, Field, Scheme


def values_of(codes):
    """In the model's order of columns."""
    count = codes.shape[0]
    stored = torch.cat(
        [codes.read(*each).values() for each in ((0, count // 2), (count // 2, count)) if each[1]]
    )
    return torch.empty_like(stored).scatter(1, codes.column_orders(torch.arange(count)), stored)


def step_that_keeps_rows(chooser, count, width):
    at, divisor = chooser.randrange(count), chooser.choice([x for x in (1, 2, 3, 4) if count % x == 0])
    ids, order = torch.randint(-count, count, (chooser.randint(1, 40),)), torch.randperm(width)
    return chooser.choice(
        [
            lambda x: x[at:],
            lambda x: x[at::3],
            lambda x: x[ids],
            lambda x: x[:, order],
            lambda x: x.T.index_select(1, ids % count).T,
            lambda x: torch.cat([x, x.new_zeros(3, width), x[:1]]),
            lambda x: torch.stack([x, x], 1).flatten(0, 1),
            lambda x: torch.stack([x.T, x.T], -1).reshape(width, -1).T,
            lambda x: x.view(divisor, -1, width).transpose(0, 1).reshape(-1, width),
            lambda x: x.view(count, 4, -1).mT.reshape(count, width),
            lambda x: x.view(divisor, -1, width).mT.unbind()[-1].T,
            lambda x: x.flatten().view(count, width).expand(1, -1, -1).squeeze(0).float(),
        ]
    )


def test_codes_are_found_behind_any_chain_that_keeps_rows_whole():
    for seed in range(60):
        chooser, _ = random.Random(seed), torch.manual_seed(seed)
        found = torch.cat([random_matrix(GROUPS, 12, 64, chooser.random() < 0.3) for _ in range(2)])
        expected = read(found)
        for _ in range(4):
            step = step_that_keeps_rows(chooser, *expected.shape)
            found, expected = step(found), step(expected)
        assert read(found).equal(expected) and read(quick_to_read(found)).equal(expected), seed
        assert not expected.any() or values_of(codes_of(found)).equal(expected), seed


def test_whatever_codes_are_found_behind_any_chain_have_its_values():
    kept = 0
    for seed in range(120):
        chooser, _ = random.Random(seed), torch.manual_seed(seed)
        found = random_matrix(NIBBLES, 64, 128)
        for _ in range(2):
            start, width = chooser.choice([0, 16, 32]) % found.shape[1], chooser.choice([32, 64, 128])
            found = chooser.choice(
                [
                    found.T,
                    found[:, start : start + width],
                    found[:, ::2],
                    found.reshape(-1, width) if found.numel() % width == 0 else found,
                    torch.cat([found, found], 1),
                    torch.cat([found, torch.ones(1, found.shape[1])]),
                    found.bfloat16().float(),
                ]
            )
        if codes := codes_of(found):
            assert values_of(codes).equal(read(found)), seed
            kept += 1
    assert 10 < kept < 100


def test_a_slice_of_columns_keeps_its_codes_if_it_starts_a_group():
    matrix = random_matrix(NIBBLES, 8, 128)
    assert stored_dtype(matrix[:, 32:80]) == NIBBLES.name
    assert stored_dtype(matrix[:, 16:80]) == stored_dtype(matrix.T) == "float32"


def test_floats_keep_the_precision_that_they_were_stored_in():
    half, zeros = lazy(torch.randn(4, 8).bfloat16()).float(), torch.zeros(2, 8)
    assert stored_dtype(half.view(8, 4)) == stored_dtype(half, zeros) == "bfloat16"
    assert stored_dtype(half.half().float()) == "float16"
    assert stored_dtype(half, zeros + 0.1) == stored_dtype(half, half.half()) == "float32"


def test_outputs_are_divided_by_scheme_and_column_order():
    def expert():
        parts = (
            random_matrix(NIBBLES, 2, 32),
            random_matrix(BYTES, 2, 32),
            random_matrix(NIBBLES, 2, 32, True),
        )
        return torch.stack([*parts, torch.ones(2, 32)], 1).flatten(0, 1)

    groups = alike_rows(torch.stack([expert(), expert()]))
    assert [each.tolist() for each in groups] == [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize(
    "scheme",
    [
        *OWN_SCHEMES.values(),
        Scheme(4, (Field("e8m0", 32),), table=E2M1, shift=1),
        Scheme(4, (Field("e4m3", 16), Field("f32", 0, divides=True)), table=E2M1, shift=1),
        Scheme(1, (Field("f16", 128),), table=(-1, 1)),
    ],
)
def test_padding_is_zero(scheme):
    assert zero_rows(scheme, 2, 128).values().equal(torch.zeros(2, 128))
