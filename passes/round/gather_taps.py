"""Takes the target's states to the drafter's projection in one launch."""

import torch
from torch.fx import Node

from specc.ir import ops
from specc.ir.graph import arguments, is_call, is_weight, type_of, weight_of
from specc.passes.rules import DRAFT, Builder, Replacement, rewrite


@rewrite(ops.concat, preserves_bits=True)
def merge_norms(out: Node) -> Replacement | None:
    """[norm(a), norm(b)] -> norm([a, b]), with each still a group of its own.

    Skipped unless the norms are alike, read only weights, and have no other reader.
    """
    (parts,) = arguments(out)
    if len(parts) < 2 or not all(is_call(each, ops.norm) and len(each.users) == 1 for each in parts):
        return None
    sources, *options, extras = zip(*map(arguments, parts), strict=True)
    if any(len(set(each)) > 1 for each in options) or not all(is_weight(x) for each in extras for x in each):
        return None

    def build(g: Builder) -> Node:
        joined = [
            g.weight(torch.cat([weight_of(x).exact() for x in same], 1)) for same in zip(*extras, strict=True)
        ]
        return g.call(ops.norm, g.call(ops.concat, list(sources)), *(each[0] for each in options), joined)

    return build


@rewrite(ops.concat, preserves_bits=True, on=[DRAFT])
def gather_taps(out: Node) -> Replacement | None:
    """[a[rows], b[rows]] -> one copy of the accepted rows, from where the target left them to their place.

    Skipped if a part has another reader.
    """
    (parts,) = arguments(out)
    if not all(is_call(each, ops.take_rows) and len(each.users) == 1 for each in parts):
        return None
    sources, indices = zip(*map(arguments, parts), strict=True)
    if len(set(indices)) > 1 or any(type_of(each).dtype != "float32" for each in sources):
        return None
    return lambda g: g.call(ops.gather_rows, list(sources), indices[0], None)
