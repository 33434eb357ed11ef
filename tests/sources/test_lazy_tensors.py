"""Lazy tensors against ordinary ones."""

import random
from dataclasses import dataclass, field

import pytest
import torch

from specc.ir.lazy import LazyTensor, lazy, read
from specc.ir.weights import WeightTable, project


@dataclass(eq=False)
class ScaledBytes:
    """A weight format: signed bytes with a scale for each row. It records which rows are decoded."""

    codes: torch.Tensor
    scales: torch.Tensor
    decoded: list = field(default_factory=list)
    dtype = torch.float32

    @property
    def shape(self):
        return self.codes.shape

    def decode(self, start, stop):
        self.decoded += range(start, stop)
        return self.codes[start:stop] * self.scales[start:stop]


def scaled_bytes(rows, width):
    return ScaledBytes(torch.randint(-9, 9, (rows, width), dtype=torch.int8), torch.rand(rows, 1))


def random_step(chooser, shape):
    dim, other = (chooser.randrange(-len(shape), len(shape)) for _ in range(2))
    at, size = chooser.randrange(shape[dim]), chooser.randint(1, shape[dim])
    order, dtype = (
        chooser.sample(range(len(shape)), len(shape)),
        chooser.choice([torch.bfloat16, torch.float32]),
    )
    steps = [
        lambda x: x.transpose(dim, other),
        lambda x: x.permute(order),
        lambda x: x.narrow(dim, at, min(size, shape[dim] - at)),
        lambda x: x.split(size, dim)[-1],
        lambda x: x.split([shape[dim] - size, size], dim)[1],
        lambda x: torch.cat([x, x.narrow(dim, at, 1), x], dim),
        lambda x: torch.stack([x.narrow(dim, at, 1), x.narrow(dim, 0, 1)], other),
        lambda x: x.reshape(-1, shape[dim]),
        lambda x: x.reshape(shape[dim], -1),
        lambda x: x.to(dtype),
        lambda x: x.detach().contiguous(),
    ]
    if len(shape) > 1:
        steps += [lambda x: x.select(dim, -1 - at), lambda x: x.unbind(dim)[at]]
    return chooser.choice(steps)


def test_any_chain_of_views_and_casts_stays_lazy_and_reads_the_same_values():
    for seed in range(150):
        chooser = random.Random(seed)
        expected = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(seed))
        found = lazy(expected)
        for _ in range(7):
            step = random_step(chooser, expected.shape)
            found, expected = step(found), step(expected)
            assert isinstance(found, LazyTensor), seed
            torch.testing.assert_close(read(found), expected, atol=0, rtol=0, msg=f"seed {seed}")
        ids = torch.tensor([[-1, 0]])
        assert found[ids].equal(expected[ids]) and (found + 1).equal(expected + 1), seed


def test_only_the_rows_that_are_used_are_decoded():
    gates, ups = ([scaled_bytes(6, 4) for _ in range(3)] for _ in range(2))
    experts = torch.cat([torch.stack([lazy(each) for each in half]) for half in (gates, ups)], 1)
    rows = experts.view(36, 4)[16:20]
    assert experts.new_zeros(2).equal(torch.zeros(2)) and experts.half().new_ones(1).dtype == torch.half
    assert not any(each.decoded for each in gates + ups)
    found = torch.eye(4) @ rows
    assert [each.decoded for each in gates + ups] == [[], [4, 5], [], [], [0, 1], []]
    assert found.equal(torch.cat([gates[1].decode(4, 6), ups[1].decode(0, 2)]))


def test_a_table_finds_a_lazy_weight_by_its_values():
    stored, table = scaled_bytes(600, 2000), WeightTable()
    weight, values = table.add(lazy(stored)), stored.decode(0, 600)
    assert table.add(values) is weight
    values[-1, -1] += 1
    assert table.add(values) is not weight


def test_a_product_in_chunks_is_the_whole_product():
    x, matrix = torch.randn(2, 3, 1500), torch.randn(1500, 1500).bfloat16()
    for each in (matrix, matrix.T, lazy(matrix), lazy(matrix).float()):
        torch.testing.assert_close(project(x, each), x @ read(each).float().T, atol=1e-3, rtol=0)


def test_a_write_is_refused_and_not_lost():
    with pytest.raises(RuntimeError, match="still in its file"):
        lazy(torch.ones(2, 2))[0].zero_()


def test_a_lookup_costs_nothing_for_the_rows_that_it_skips():
    table = torch.cat([lazy(torch.tensor(each).expand(1 << 40, 2)) for each in (1.0, 2.0)])
    assert table[torch.tensor([5, 1 << 40, -1])].tolist() == [[1, 1], [2, 2], [2, 2]]
    with pytest.raises(IndexError):
        table[torch.tensor([1 << 41])]
