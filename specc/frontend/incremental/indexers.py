"""Sparse attention is dense for as long as its indexer has room for every key.

An indexer scores each pair of positions, and a query sees its best keys. While `topk` takes them all, the
scores decide only their order, so zeros serve as well, and the mask then depends on positions alone.
"""

import bisect
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specc.frontend.exported import Exported, named_arguments, op_name, sources
from specc.frontend.incremental.positions import data_nodes, is_square
from specc.ir.errors import CompileError

_PRODUCTS = ("matmul", "bmm", "mm")


def refuse_sparse_lengths(exported: Exported, length: int) -> None:
    for node in _selections(exported):
        if (dense := _dense_length(exported, node, min(length, exported.longest or length))) < length:
            raise CompileError(
                f"{exported.name} has sparse attention, which specc serves only while it sees every key; "
                f"give a --context of at most {dense}"
            )


def without_indexers(exported: Exported, length: int) -> Exported:
    """The same model up to that length. Layers share their masks, which are costly to compute."""
    refuse_sparse_lengths(exported, length)
    if not (selections := _selections(exported)):
        return exported
    data, graph = data_nodes(exported), Graph()
    zeroed = {product for node in selections for product in _products_behind(node, data)}
    copies: dict[Node, Node] = {}
    made: dict[Hashable, Node] = {}
    for node in exported.graph.nodes:
        if node in zeroed:
            key: Hashable = str(node.meta["val"].shape), node.meta["val"].dtype
        elif node.op == "call_function" and op_name(node) != "sym_size":
            key = node.target, repr(map_arg((node.args, node.kwargs), copies.__getitem__))
        else:
            key = node
        if key not in made and node.op != "output":
            made[key] = graph.node_copy(node, copies.__getitem__)
            if node in zeroed:
                made[key].target, made[key].args = torch.ops.aten.full.default, ([], 0.0)
        if key in made:
            copies[node] = made[key]
    return replace(
        exported,
        graph=graph,
        constants={copies[node]: value for node, value in exported.constants.items()},
        roles={copies[node]: role for node, role in exported.roles.items()},
        results=[copies[node] for node in exported.results],
    )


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
