"""Sparse attention is dense for as long as its indexer has room for every key.

An indexer scores each pair of positions, and a query sees its best keys. While `topk` takes them all, the
scores decide only their order, so zeros serve as well, and the mask then depends on positions alone.
"""

import bisect
from typing import Any

import torch
from torch.fx import Node

from specc.frontend.exported import Exported, named_arguments, op_name, sources
from specc.frontend.incremental.positions import data_nodes, is_square
from specc.frontend.incremental.replacing import with_replaced
from specc.ir.errors import CompileError

_PRODUCTS = ("matmul", "bmm", "mm")


def refuse_sparse_lengths(exported: Exported, length: int) -> None:
    for node in _selections(exported):
        if (dense := _dense_length(exported, node, min(length, exported.longest or length))) < length:
            raise CompileError(
                f"{exported.name} has sparse attention, which specc serves only while it sees every key; "
                f"give a --context of at most {dense}"
            )


def without_indexers(exported: Exported) -> Exported:
    """The same model while it is dense. Layers share their masks, which are costly to compute."""
    selections = _selections(exported)
    data = data_nodes(exported) if selections else set()
    products = {product for node in selections for product in _products_behind(node, data)}
    # Only `with_replaced` reads the sizes, to tell which zeros are the same.
    zeros = {each: (torch.ops.aten.full.default, (str(each.meta["val"].shape), 0.0)) for each in products}
    return with_replaced(exported, zeros)


def _selections(exported: Exported) -> list[Node]:
    """The `topk` calls that choose among positions for each position."""
    return [
        node
        for node in exported.live_nodes()
        if op_name(node) == "topk" and is_square(exported, scores := sources(node)[0])
        if exported.varies(scores.meta["val"].shape[named_arguments(node)["dim"]])
    ]


def _dense_length(exported: Exported, node: Node, limit: int) -> int:
    axis = named_arguments(node)["dim"]
    offered, kept = sources(node)[0].meta["val"].shape[axis], node.meta["val"][0].shape[axis]

    def drops_some(length: int) -> bool:
        return exported.size_at(kept, length) < exported.size_at(offered, length)

    return bisect.bisect(range(1, limit + 1), False, key=drops_some)


def _products_behind(node: Any, data: set[Node]) -> set[Node]:
    """The nearest matmuls that its value comes from."""
    found, seen, pending = set(), {node}, [node]
    while pending:
        for source in data.intersection(sources(pending.pop())) - seen:
            seen.add(source)
            if op_name(source) in _PRODUCTS:
                found.add(source)
            else:
                pending.append(source)
    return found
