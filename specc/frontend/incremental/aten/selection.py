"""Ops that choose by a token's own values: embeddings and the parts of a router."""

from typing import Any

from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import chooses_matrices, op_name
from specc.frontend.incremental import experts
from specc.frontend.incremental.aten.layout import rearranged
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.translation import Translation, by_name, rule


@rule("embedding")
@by_name
def embedding(t: Translation, node: Node, weight: Node, indices: Node, **_: Any) -> Tensor:
    return t.emit.embed(t.constants.value(weight), t.cells(indices))


@rule("index", "index_select")
def index(t: Translation, node: Node) -> Any:
    table: Any = node.args[0]
    ids: Any = node.args[-1]
    if table in t.data:
        return rearranged(t, node)
    if isinstance(ids, list):
        ids = ids[0] if len(ids) == 1 else None
    if ids is None or (op_name(node) == "index_select" and node.args[1] != 0):
        raise Unsupported("has no lowering")
    chosen = experts.Chosen if chooses_matrices(node) else t.emit.embed
    return chosen(t.constants.value(table), t.cells(ids))


@rule("topk")
@by_name
def top_k(t: Translation, node: Node, input: Node, k: int, dim: int, largest: bool, **_: Any) -> list[Tensor]:
    if not largest:
        raise Unsupported("has no lowering for the smallest values")
    return [each.movedim(-1, dim) for each in t.emit.top_k(t.cells(input).movedim(dim, -1), k)]
