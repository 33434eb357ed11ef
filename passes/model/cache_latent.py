"""Multi-head latent attention with absorbed projections (DeepSeek-V2, arXiv 2405.04434, section 2.1)."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specc.ir import ops
from specc.ir.attention import KvHeads
from specc.ir.codes import stored_dtype
from specc.ir.formulas import operand
from specc.ir.graph import add_weight, arguments, calls, is_call, type_of, weight_of
from specc.ir.ops.model.routing import expert_rows
from specc.ir.quantization import GROUP
from specc.ir.schemes import is_quantized
from specc.ir.types import paged
from specc.ir.weights import WeightTable
from specc.passes.rules import Builder, graph_pass

_LEAST_SAVING = 4  # a factor on the cache's size. Every head then reads a wider key, which has to pay.
_FILLER = 8  # columns that make a key wider than its value, if heads share none. Queries have 0 there.
_Column = tuple[Node, int]
_Heads = list[list[_Column]]


@dataclass(frozen=True)
class _Latent:
    """Each head's value, and its key's `projected` columns, are rows of one matrix times `vector`."""

    vector: Node
    matrix: Node
    key_rows: list[slice]
    value_rows: list[slice]
    projected: list[bool]  # for each column of a key
    shared: list[_Column]  # the key's other columns, which all heads have in common


@graph_pass(preserves_bits=False, changes_caches=True)
def cache_latent(graph: Graph, weights: WeightTable) -> int:
    """Caches the vector that all heads' keys and values are projected from, in place of those.

    Sound because q . (K c) = (K^T q) . c, and a weighted sum of V c is V times that sum of c.
    """
    found = [(write, latent) for write in calls(graph, ops.write_cache) if (latent := _latent_of(write))]
    for write, latent in found:
        _absorb(Builder(graph, weights), write, latent)
    return len(found)


def _latent_of(write: Node) -> _Latent | None:
    cache, keys, values, _, _, heads = arguments(write)
    if (
        values is None
        or cache.op != "placeholder"
        or not all(is_call(x, ops.attention) for x in _readers(write))
    ):
        return None
    value_columns = _by_head(values, heads.count)
    projection = value_columns[0][0][0]
    if not is_call(projection, ops.linear) or arguments(projection)[2] != operand(0):
        return None
    vector, (matrix, *_), *_ = arguments(projection)
    key_columns = _by_head(keys, heads.count)
    projected = [node is projection for node, _ in key_columns[0]]
    own, shared = _divided(key_columns, projected)
    rows = [each for head in (*own, *value_columns) if (each := _run_of(head, projection))]
    if len(rows) < 2 * heads.count or any(head != shared[0] for head in shared):
        return None
    if (type_of(vector).width + len(shared[0])) * _LEAST_SAVING > heads.slot_width:
        return None
    return _Latent(vector, matrix, rows[: heads.count], rows[heads.count :], projected, shared[0])


def _absorb(g: Builder, write: Node, latent: _Latent) -> None:
    cache, _, _, rows, page_table, _ = arguments(write)
    rank = type_of(latent.vector).width
    rest = latent.shared or [(latent.vector, 0)] * _FILLER
    heads = KvHeads(1, rank + len(rest), rank, values_in_keys=True)
    cache.meta["type"] = paged(heads.slot_width, type_of(cache).dtype)
    with g.graph.inserting_before(write):
        keys = _gathered(g, _columns(latent.vector) + rest)
        written = g.call(ops.write_cache, cache, keys, None, rows, page_table, heads)
    for reader in _readers(write):
        with g.graph.inserting_before(reader):
            reader.replace_all_uses_with(_attention(g, reader, written, latent))
        g.graph.erase_node(reader)
    write.replace_all_uses_with(written)
    g.graph.erase_node(write)


def _attention(g: Builder, old: Node, cache: Node, latent: _Latent) -> Node:
    queries, _, rows, page_table, spec, *per_head = arguments(old)
    count, heads = type_of(queries).width // spec.heads.key_width, arguments(cache)[-1]
    matrix, stored = weight_of(latent.matrix).values(), type_of(latent.matrix).dtype
    has_codes = weight_of(latent.matrix).codes() is not None

    # A mixture of experts in which each query head always chooses its key head. A row's first column is its
    # sequence, so the table has a row for each.
    choices = torch.arange(count, dtype=torch.int32) // (count // spec.heads.count)
    ids = g.call(ops.take_rows, g.weight(choices.repeat(type_of(page_table).capacity, 1), "int32"), rows)

    def by_head(x: Node, matrices: list[Tensor], outputs: int) -> Node:
        height, width = matrices[0].shape
        zeros = torch.zeros(expert_rows(outputs) - height, width, dtype=matrix.dtype)
        parts = [part for each in matrices for part in (each, zeros) if len(part)]
        dtype = type_of(cache).dtype if is_quantized(stored) and width < GROUP else stored
        if has_codes:  # a transposed matrix cannot keep them, and is widened
            dtype = stored_dtype(*parts)
        return g.call(
            ops.routed_linear, x, add_weight(g.graph, g.weights.add(*parts, dtype=dtype)), ids, outputs
        )

    own, shared = _divided(_by_head(queries, count), latent.projected)
    transposed = [matrix[each].T for each in latent.key_rows]
    absorbed = by_head(_gathered(g, chain(*own)), transposed, heads.key_width - len(latent.shared))
    queries = _gathered(g, chain(*map(operator.add, _by_head(absorbed, count), shared)))
    mixed = g.call(ops.attention, queries, cache, rows, page_table, replace(spec, heads=heads), *per_head)
    return by_head(mixed, [matrix[each] for each in latent.value_rows], spec.heads.value_width)


def _readers(write: Node) -> list[Node]:
    return [each for each in write.users if each.op != "output"]


def _columns(node: Node) -> list[_Column]:
    """Where each was computed, before the ops that only move columns."""
    args = arguments(node)
    if is_call(node, ops.slice_columns):
        return _columns(args[0])[args[1] : args[1] + args[2]]
    if is_call(node, ops.gather_columns):
        return list(map(_columns(args[0]).__getitem__, weight_of(args[1]).exact()[0].tolist()))
    if is_call(node, ops.concat):
        return list(chain(*map(_columns, args[0])))
    return [(node, place) for place in range(type_of(node).width)]


def _by_head(node: Node, count: int) -> _Heads:
    columns, width = _columns(node), type_of(node).width // count
    return [columns[start : start + width] for start in range(0, len(columns), width)]


def _divided(heads: _Heads, chosen: list[bool]) -> tuple[_Heads, _Heads]:
    """Each head's chosen columns, and its others."""
    others = [not each for each in chosen]
    return [list(compress(head, chosen)) for head in heads], [list(compress(head, others)) for head in heads]


def _run_of(columns: list[_Column], node: Node) -> slice | None:
    """If they are adjacent columns of that node."""
    start, stop = (columns[0][1], columns[0][1] + len(columns)) if columns else (0, 0)
    return (
        slice(start, stop) if columns and columns == [(node, each) for each in range(start, stop)] else None
    )


def _gathered(g: Builder, wanted: Iterable[_Column]) -> Node:
    columns = list(wanted)
    parts = list(dict.fromkeys(node for node, _ in columns))
    starts = dict(zip(parts, accumulate((type_of(each).width for each in parts), initial=0), strict=False))
    whole = g.call(ops.concat, parts) if len(parts) > 1 else parts[0]
    places = [starts[node] + place for node, place in columns]
    if places == list(range(type_of(whole).width)):
        return whole
    return g.call(ops.gather_columns, whole, g.weight(torch.tensor([places], dtype=torch.int32), "int32"))
