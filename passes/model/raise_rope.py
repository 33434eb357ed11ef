"""Finds rotary embeddings."""

import torch
from torch.fx import Node

from specc.ir import ops
from specc.ir.graph import type_of
from specc.passes.model.columns import operands_of, origin_of
from specc.passes.rules import Replacement, rewrite


@rewrite(ops.pointwise, preserves_bits=False)
def raise_rope(out: Node) -> Replacement | None:
    """x * cos + rotate_half(x) * sin -> rope(x, cos, sin). Interleaved and partial forms stay generic."""
    products = [operands_of(term, "mul") for term in operands_of(out, "add") or []]
    if len(products) != 2 or not products[0] or not products[1]:
        return None
    (x, cos), (rotated, sin) = products[0], products[1]
    cosines, sines, plain = origin_of(cos), origin_of(sin), origin_of(x)
    size, columns = type_of(cosines.base).width, torch.arange(type_of(x).width)
    if size % 2 or len(columns) % size or type_of(sines.base).width != size:
        return None
    is_low = columns % size < size // 2
    partners = plain.at(torch.where(is_low, columns + size // 2, columns - size // 2))
    if all(
        type_of(each.base).extent and each.equals(each.base, columns % size) for each in (cosines, sines)
    ) and origin_of(rotated).equals(
        plain.base, partners.columns, partners.signs * torch.where(is_low, -1, 1)
    ):
        return lambda g: g.call(ops.rope, x, cosines.base, sines.base)
    return None
