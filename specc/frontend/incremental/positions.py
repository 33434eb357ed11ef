"""Whatever depends on positions alone becomes a table with a row for each position."""

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import Evaluator, Exported, sources
from specc.frontend.incremental.cells import PROBE_LENGTH, Unsupported


def data_nodes(exported: Exported) -> set[Node]:
    """The nodes whose values depend on the tokens, or on other inputs that differ from row to row."""
    found = {node for node, role in exported.roles.items() if role not in ("positions", "ones")}
    for node in exported.live_nodes():
        if found.intersection(sources(node)):
            found.add(node)
    return found


def longest_length(exported: Exported, limit: int) -> int:
    """The most positions, up to `limit`, that the exported range and the model's own tables allow."""
    data = data_nodes(exported)
    tables = [
        node
        for node in exported.live_nodes()
        if node not in data and isinstance(node.meta.get("val"), Tensor)
        if len(exported.length_axes(node)) == 1 and not _reads_a_square(exported, node)
    ]

    def fits(length: int) -> bool:
        evaluate = Evaluator(exported, length)
        try:
            return all(list(evaluate(node).shape) == exported.shape_at(node, length) for node in tables)
        except (IndexError, RuntimeError):
            return False

    low, high = 0, min(limit, exported.longest or limit)
    if fits(high):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def is_square(exported: Exported, node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor) and len(exported.length_axes(node)) > 1


def _reads_a_square(exported: Exported, node: Node) -> bool:
    return any(is_square(exported, source) for source in sources(node))


def tabulate(exported: Exported, node: Node, short: Evaluator, full: Evaluator) -> tuple[Tensor, int]:
    """The node's value with positions first, and the axis they came from. A constant gets one row."""
    axes = exported.length_axes(node)
    if len(axes) != 1 or exported.shape_at(node, PROBE_LENGTH)[axes[0]] != PROBE_LENGTH:
        raise Unsupported("reads a value that does not have one entry for each position")
    table, start = (evaluate(node).movedim(axes[0], 0) for evaluate in (full, short))
    dtype = torch.promote_types(table.dtype, torch.float32)  # it may be complex
    if not torch.allclose(table[:PROBE_LENGTH].to(dtype), start.to(dtype), rtol=1e-4, atol=1e-5):
        raise Unsupported("reads a value that changes with the length of the sequence")
    if axes[0] and torch.equal(table[:, :1].expand_as(table), table):
        table = table[:, :1]  # the same for a whole batch
    return (table[:1] if table.stride(0) == 0 else table), axes[0]
