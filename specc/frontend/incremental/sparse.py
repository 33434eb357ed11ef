"""Finds a mixture that is written to run every expert, on inputs that are zero for all but the chosen ones.

Scattering a `topk` into a constant makes a tensor with a part for each expert, where every unchosen part is
one known number. Such tensors are followed beside their dense cells, and computed for the chosen experts
alone. A sum over the experts then takes that form, if the number is 0, and the dense form is dead code.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import JOINING_OPS, LAYOUT_OPS, apply, named_arguments, op_name, sources
from specc.frontend.incremental import elementwise, experts
from specc.frontend.incremental.cells import cells_at, columns_of, rows_of
from specc.frontend.incremental.translation import Translation
from specc.ir.formulas import evaluate, operand
from specc.ir.graph import arguments, maker_of

_MOVES = LAYOUT_OPS - JOINING_OPS - {"copy"}


@dataclass(frozen=True)
class _Sparse:
    places: Any  # in the tensor's shape: expert * size + place in that expert's part. A list after a split.
    chosen: Tensor  # cells, [choices, size]
    ids: Tensor  # columns, [choices]
    experts: int
    fill: float

    def parts(self, by_expert: Tensor) -> Tensor | None:
        """The chosen cells, if `by_expert[e]` holds the same places of each expert `e`."""
        starts = torch.arange(self.experts) * self.chosen.shape[1]
        is_aligned = torch.equal(by_expert.movedim(0, -1), by_expert[0, ..., None] + starts)
        return self.chosen[:, by_expert[0]] if is_aligned else None


class SparseExperts:
    def __init__(self, translation: Translation) -> None:
        self._t, self._known = translation, dict[Node, _Sparse]()

    def follow(self, node: Node) -> None:
        """Call it once the node's dense value is known."""
        name, found = op_name(node), None
        read = [each for each in sources(node) if each in self._t.data]
        first = self._known.get(read[0]) if read == list(node.args[:1]) and read else None
        if name == "scatter":
            found = self._scattered(node)
        elif name in elementwise.RULES and self._known.keys() & read:
            found = self._computed(node)
        elif first and name == "_to_copy" and node.meta["val"].is_floating_point():
            found = first
        elif first and name in _MOVES:
            moved = apply(node, lambda each: first.places if each in read else self._t.constants.short(each))
            found = replace(first, places=moved)
        elif first and name in ("bmm", "matmul") and first.fill == 0:
            found = self._multiplied(first, node.args[1])
        elif first and name == "sum" and first.fill == 0:
            self._sum(node, first)
        if found:
            self._known[node] = found

    def _scattered(self, node: Node) -> _Sparse | None:
        t, (base, axis, index, values) = self._t, named_arguments(node).values()
        while op_name(base) in _MOVES:
            base = base.args[0]
        if op_name(base) not in ("full", "full_like") or values not in t.data:
            return None
        ids, given = (t.cells(each).movedim(axis, -1) for each in (index, values))
        columns, count = columns_of(ids).reshape(-1, ids.shape[-1]), t.shape(node)[axis]
        if experts.ranked_count(ids, t.columns) != count or given.shape != ids.shape or ids.ndim < 2:
            return None
        # Each token needs one list of different experts.
        _, _, groups = arguments(maker_of(t.columns.source(int(columns[0, 0]))[0]))
        if groups > 1 or (columns != columns[0]).any() or (columns[0].diff() <= 0).any():
            return None
        places = torch.arange(count * len(columns)).view(count, *ids.shape[:-1]).movedim(0, axis)
        chosen = given.reshape(columns.shape).T
        return _Sparse(places.contiguous(), chosen, columns[0], count, float(t.constants.value(base.args[1])))

    def _computed(self, node: Node) -> _Sparse | None:
        t, read = self._t, [each for each in node.args if isinstance(each, Node)]
        if node.kwargs.get("rounding_mode") or not t.data.issuperset(read) or set(sources(node)) != set(read):
            return None
        known = [self._known[each] for each in read if each in self._known]
        lead, shape = known[0], t.shape(node)
        owners = lead.places.expand(shape).flatten() // lead.chosen.shape[1]
        if len(owners) % lead.experts or not all(torch.equal(each.ids, lead.ids) for each in known):
            return None
        order = owners.argsort(stable=True).view(lead.experts, -1)
        operands = [self._part_of(each, shape, order) for each in read]
        given = [part for part in operands if part is not None]
        if len(given) < len(read) or (len(known) < len(read) and (op_name(node) != "mul" or lead.fill != 0)):
            return None

        def as_formula(x: Any) -> Any:
            return operand(read.index(x)) if isinstance(x, Node) else float(x) if isinstance(x, int) else x

        formula = elementwise.RULES[op_name(node)](*map(as_formula, node.args), **node.kwargs)
        fills = [torch.tensor(self._known[each].fill if each in self._known else 1.0) for each in read]
        places = order.flatten().argsort().view(shape)
        chosen = t.emit.pointwise(formula, *given)
        return replace(lead, places=places, chosen=chosen, fill=float(evaluate(formula, fills)))

    def _part_of(self, node: Node, shape: list[int], order: Tensor) -> Tensor | None:
        """Its cells for the chosen experts. A dense operand must be the same for every expert."""
        if sparse := self._known.get(node):
            return sparse.parts(sparse.places.expand(shape).flatten()[order])
        cells = self._t.cells(node).expand(shape).flatten()[order]
        return cells[:1] if (cells == cells[0]).all() else None

    def _multiplied(self, x: _Sparse, table: Any) -> _Sparse | None:
        if self._t.exported.length_axes(table):
            return None
        matrices = self._t.constants.value(table)
        vectors = x.parts(x.places) if x.places.ndim == matrices.ndim == 3 else None
        if vectors is None or len(matrices) != x.experts:
            return None
        ids = cells_at(rows_of(vectors[..., 0]), x.ids[:, None]).flatten()
        chosen, t = experts.Chosen(matrices, ids), self._t
        products = experts.multiply(chosen, vectors.flatten(0, 1)[:, None], False, t.columns, t.site)
        products = products.reshape(len(x.ids), -1)
        places = torch.arange(x.experts * products.shape[1]).view(*x.places.shape[:2], -1)
        return replace(x, places=places, chosen=products)

    def _sum(self, node: Node, x: _Sparse) -> None:
        axes = named_arguments(node).get("dim") or []
        if len(axes) == 1 and (terms := x.parts(x.places.movedim(axes[0], 0))) is not None:
            total = terms if len(terms) == 1 else self._t.emit.reduce(terms, "sum", [0])
            self._t.values[node] = total.reshape(self._t.shape(node))
