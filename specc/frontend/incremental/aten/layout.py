"""Ops that only rearrange or repeat elements. They run on the cells themselves."""

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import JOINING_OPS, LAYOUT_OPS, apply, op_name
from specc.frontend.incremental.cells import MixesPositions, Unsupported
from specc.frontend.incremental.translation import Translation, rule


@rule(*LAYOUT_OPS - {"index", "index_select", "copy"})
def rearranged(t: Translation, node: Node) -> Any:
    def value_of(source: Node) -> Any:
        is_tensor = isinstance(source.meta.get("val"), Tensor)
        is_moved = source is node.args[0] or (is_tensor and op_name(node) in JOINING_OPS)
        if source in t.data and not is_moved:
            raise Unsupported("selects by a value that depends on the tokens, which has no lowering")
        if source in t.data:
            return t.values[source]
        if is_moved and not t.exported.length_axes(source):
            raise MixesPositions
        return t.cells(source) if is_moved else t.constants.short(source)

    # A part of the sequence would be followed rightly at the probe's length alone.
    values = node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
    for value in values:
        short, double = (
            math.prod(t.exported.size_at(n, length) for n in value.shape) for length in (64, 128)
        )
        if double != 2 * short:
            raise Unsupported("takes only some positions, so there are not logits for each token")
    return apply(node, value_of)
