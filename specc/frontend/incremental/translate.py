"""Walks an exported graph and rebuilds what depends on the tokens from row-wise ops and attention."""

from collections.abc import Mapping
from typing import Any

from torch.fx import Graph, Node

import specc.frontend.incremental.aten  # noqa: F401  (fills the tables of rules)
from specc.frontend.exported import EXAMPLE_LENGTH, Exported, op_name, sources
from specc.frontend.incremental.cells import PROBE_LENGTH, MixesPositions, Unsupported, columns_of, rows_of
from specc.frontend.incremental.hashes import with_hashes
from specc.frontend.incremental.indexers import refuse_sparse_lengths, without_indexers
from specc.frontend.incremental.integers import is_integer
from specc.frontend.incremental.positions import is_square
from specc.frontend.incremental.refusals import described, refusal, refuse_mixing_ops, runs_along_positions
from specc.frontend.incremental.relative import by_distance
from specc.frontend.incremental.residual import mark_module
from specc.frontend.incremental.site import Site
from specc.frontend.incremental.sparse import SparseExperts
from specc.frontend.incremental.translation import OP_RULES, VALUE_RULES, Translation
from specc.frontend.sources.messages import unforeseen
from specc.ir.errors import CompileError
from specc.ir.graph import add_input, remove_dead_nodes
from specc.ir.types import Type


def make_incremental(exported: Exported, site: Site, input_types: Mapping[str, Type]) -> Graph:
    """The graph's outputs are `result0`, `result1`, ... and its caches. Each result has positions first."""
    original, exported = exported, _simplified(exported, site.length, site.signature.vocabulary)
    refuse_sparse_lengths(original, site.length)
    t, results = Translation(exported, site), {}
    sparse = SparseExperts(t)
    try:
        for node in exported.live_nodes():
            if node in t.data:
                t.values[node] = _input(t, node, input_types) if node in exported.roles else _call(t, node)
                sparse.follow(node)
                mark_module(t.graph, node)
        for number, node in enumerate(exported.results):
            results[f"result{number}"] = _result(t, node)
    except Unsupported as cause:
        raise refusal(exported, node, cause) from None
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"rewriting {described(node)} of {exported.name} {unforeseen(error)}") from error
    t.graph.output({**results, **t.caches.newest, **t.slots})
    remove_dead_nodes(t.graph)
    return t.graph


def refuse_sequence_ops(exported: Exported) -> None:
    """For a model that is about to be refused for a lesser cause."""
    _simplified(exported, EXAMPLE_LENGTH, exported.shape_at(exported.results[0], 2)[-1])


def _simplified(exported: Exported, length: int, vocabulary: int) -> Exported:
    exported = with_hashes(without_indexers(exported), length, vocabulary)
    refuse_mixing_ops(exported)
    return exported


def _input(t: Translation, node: Node, types: Mapping[str, Type]) -> Any:
    role = t.exported.roles[node]
    cells = t.columns.cells(add_input(t.graph, role, types[role]))
    return (cells if node.meta["val"].is_floating_point() else cells[:, 0]).expand(t.shape(node))


def _call(t: Translation, node: Node) -> Any:
    kinds = {type(t.values.get(source)) for source in sources(node)}
    own = next((rule for kind, rule in VALUE_RULES.items() if kind in kinds), OP_RULES.get(op_name(node)))
    if (
        op_name(node) in ("expand", "gather")
        and not kinds & VALUE_RULES.keys()
        and is_square(t.exported, node)
    ):
        return by_distance(t, node)
    if own is None:
        raise MixesPositions if runs_along_positions(t.exported, node) else Unsupported("has no lowering")
    return own(t, node)


def _result(t: Translation, node: Node) -> Node:
    cells = t.cells(node)
    if axes := t.exported.length_axes(node):
        cells = (cells[:1] if axes[0] and cells.ndim > 2 else cells).movedim(axes[0], 0).flatten(1)
    else:  # what a causal model computes for its last position, it would compute for any
        cells = cells.reshape(1, -1)
    rows = [[row] for row in range(PROBE_LENGTH)][-len(cells) :]
    in_order = rows_of(cells).unique(dim=1).tolist() == rows
    if not in_order or (columns_of(cells) != columns_of(cells[0])).any():
        raise MixesPositions
    return (t.columns.ids if is_integer(node) else t.columns.value)(columns_of(cells[0]))
