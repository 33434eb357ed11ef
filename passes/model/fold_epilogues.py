"""Moves elementwise work into the op that makes its input, while that is still in registers."""

from torch.fx import Node

from specc.ir import formulas, ops
from specc.ir.formulas import operand
from specc.ir.graph import arguments
from specc.passes.rules import Replacement, rewrite


@rewrite(ops.pointwise, preserves_bits=False)
def fold_into_linear(out: Node) -> Replacement | None:
    """f(linear(x, a), linear(x, b), y) -> one linear: a bias, an activation, a gate or a residual."""
    formula, operands = arguments(out)
    foldable = [each for each in operands if _is_bare(each, ops.linear)]
    if not foldable:
        return None
    x = arguments(max(foldable))[0]  # the latest, so that no earlier product has to wait
    products = [each for each in foldable if arguments(each)[0] is x]
    extras = [each for each in operands if each not in products]
    weights = [arguments(each)[1][0] for each in products]
    epilogue = formulas.over(formula, operands, products + extras)
    return lambda g: g.call(ops.linear, x, weights, epilogue, extras)


@rewrite(ops.pointwise, preserves_bits=False)
def fold_into_norm(out: Node) -> Replacement | None:
    """f(norm(x), y) -> one norm: its gain and bias."""
    formula, operands = arguments(out)
    normed = next((each for each in operands if _is_bare(each, ops.norm)), None)
    if normed is None:
        return None
    extras = [each for each in operands if each is not normed]
    epilogue = formulas.over(formula, operands, [normed, *extras])
    return lambda g: g.call(ops.norm, *arguments(normed)[:-2], epilogue, extras)


def _is_bare(node: Node, op: object) -> bool:
    """A call with no epilogue yet, and no other reader."""
    return node.target is op and len(node.users) == 1 and arguments(node)[-2] == operand(0)
