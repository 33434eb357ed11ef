"""Joins chains of elementwise ops into one formula."""

from torch.fx import Node

from specc.ir import formulas, ops
from specc.ir.graph import arguments, is_call
from specc.passes.rules import Replacement, rewrite

MAX_FORMULA_SIZE = 400  # a value that is read twice doubles a tree


@rewrite(ops.pointwise, preserves_bits=False)
def fuse_pointwise(out: Node) -> Replacement | None:
    """f(g(x), y) -> (f . g)(x, y), so g's result is never stored. Skipped when it has another reader."""
    formula, operands = arguments(out)
    for inner in operands:
        if is_call(inner, ops.pointwise) and len(inner.users) == 1:
            inner_formula, inner_operands = arguments(inner)
            merged = list(dict.fromkeys([*inner_operands, *(each for each in operands if each is not inner)]))
            inlined = {inner: formulas.over(inner_formula, inner_operands, merged)}
            fused = formulas.over(formula, operands, merged, inlined)
            if formulas.size(fused) <= MAX_FORMULA_SIZE:
                return lambda g, args=(fused, merged): g.call(ops.pointwise, *args)  # type: ignore[misc]
    return None
