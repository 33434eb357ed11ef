"""A pass from outside the package:

specc compile MODEL --passes default,examples/own_pass.py:fold_gain_into_weights --check-passes
"""

from specc.toolkit import Node, Replacement, arguments, is_call, is_weight, operand, ops, rewrite, weight_of

GAINS = [("mul", operand(0), operand(1)), ("mul", operand(1), operand(0))]


@rewrite(ops.linear, preserves_bits=False)
def fold_gain_into_weights(out: Node) -> Replacement | None:
    """linear(norm(x) * gain, w) -> linear(norm(x), w * gain). Skipped if the norm has another reader."""
    normed, matrices, epilogue, extras = arguments(out)
    if not is_call(normed, ops.norm) or len(normed.users) > 1:
        return None
    *options, formula, operands = arguments(normed)
    if formula not in GAINS or not is_weight(operands[0]):
        return None

    def build(g):
        gain = weight_of(operands[0]).exact()
        scaled = [g.weight(weight_of(each).exact() * gain, weight_of(each).dtype) for each in matrices]
        return g.call(ops.linear, g.call(ops.norm, *options, operand(0), []), scaled, epilogue, extras)

    return build
