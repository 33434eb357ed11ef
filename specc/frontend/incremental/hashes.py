"""Finds embeddings that are indexed by a hash of the last few ids.

The model's integer ops run on a window of a few symbolic ids, which gives the hash of the last position as a
list of steps. The shortest window is kept whose steps agree with the model over the whole context.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import JOINING_OPS, LAYOUT_OPS, Evaluator, Exported, apply, op_name, sources
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.positions import data_nodes
from specc.frontend.incremental.replacing import with_replaced
from specc.ir.ops.model.hashing import FUNCTIONS, Step, computed, hash_ids

_LONGEST_WINDOW, _SHORT_TRIALS = 8, 16
_SCANS = {"cummax": "maximum", "cumsum": "add"}


@dataclass(frozen=True)
class Hash:
    """The arguments of `hash_ids` for a window's ids, oldest first: each plus 1, or 0 before the first."""

    window: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]


def hashed_ids(tokens: Tensor, hash_: Hash) -> Tensor:
    """For `tokens[T]`. It also marks the node that stands for a model's own hash."""
    windows = torch.nn.functional.pad(tokens + 1, (hash_.window - 1, 0)).unfold(0, hash_.window, 1)
    return hash_ids(windows, hash_.steps, hash_.results)


def with_hashes(exported: Exported, length: int, vocabulary: int) -> Exported:
    live, calls = exported.live_nodes(), {}
    for embedding in (node for node in live if op_name(node) == "embedding"):
        ids: Any = embedding.args[1]
        nodes = _integer_ancestors(exported, ids)
        if any(op_name(node) == "remainder" for node in nodes) and len(exported.length_axes(ids)) == 1:
            trials = _trials(exported, nodes, length, vocabulary)
            if hash_ := _shortest_hash(exported, nodes, trials):
                calls[ids] = hashed_ids, (nodes[0], hash_)
    return with_replaced(exported, calls)


def _integer_ancestors(exported: Exported, ids: Node) -> list[Node]:
    """From the tokens to these ids, in order. Empty if floats or other inputs lie between them."""
    data, found, pending = data_nodes(exported), set(), [ids]
    while pending:
        if (node := pending.pop()) in data and node not in found:
            value = node.meta["val"]
            if exported.roles.get(node, "tokens") != "tokens" or (
                isinstance(value, Tensor) and value.is_floating_point()
            ):
                return []
            found.add(node)
            pending += sources(node)
    return sorted(found)


def _trials(exported: Exported, nodes: Sequence[Node], length: int, vocabulary: int) -> list[Tensor]:
    """Random texts, rich in the ids that the model looks for. Short ones try many beginnings."""
    evaluate, generator = Evaluator(exported, 2), torch.Generator().manual_seed(0)
    compared = (each for node in nodes if op_name(node) in ("eq", "ne") for each in node.args)
    numbers = [evaluate(each) if isinstance(each, Node) else each for each in compared if each not in nodes]
    special = torch.cat([torch.as_tensor(each).flatten().long() for each in (0, *numbers)]).unique()
    special, trials = special[(special >= 0) & (special < vocabulary)], []
    for size in (length, *[min(length, _LONGEST_WINDOW + 1)] * _SHORT_TRIALS):
        ordinary, chosen = (
            torch.randint(n, (size,), generator=generator) for n in (vocabulary, len(special))
        )
        trials.append(ordinary.where(torch.rand(size, generator=generator) < 0.7, special[chosen]))
    return trials


def _shortest_hash(exported: Exported, nodes: Sequence[Node], trials: Sequence[Tensor]) -> Hash | None:
    (axis,) = exported.length_axes(nodes[-1])
    expected = [Evaluator(exported, len(each), each)(nodes[-1]).movedim(axis, 0) for each in trials]
    for window in range(1, _LONGEST_WINDOW + 1):
        try:
            hash_ = _Steps(exported, nodes).hash_over(window, axis)
        except Unsupported:
            return None
        pairs = zip(trials, expected, strict=True)
        if all((hashed_ids(text, hash_) == ids.reshape(len(text), -1)).all() for text, ids in pairs):
            return hash_
    return None


class _Steps:
    """Runs integer ops on tensors whose elements are the numbers of steps."""

    def __init__(self, exported: Exported, nodes: Sequence[Node]) -> None:
        self._exported, self._nodes = exported, nodes
        self._steps: list[Step] = []
        self._numbers: dict[Step, int] = {}

    def hash_over(self, window: int, axis: int) -> Hash:
        """A row near the start has a shorter window."""
        stored = torch.tensor([self._add("id", column) for column in range(window)])
        ids = self._each("sub", stored, self._constant(1))
        results = self._run(ids[-1:]).select(axis, -1)
        for length in range(2, window + 1):
            results = self._each("where", stored[-length], self._run(ids[-length:]).select(axis, -1), results)
        return self._pruned(window, results.flatten().tolist())

    def _run(self, ids: Tensor) -> Tensor:
        evaluate, values = Evaluator(self._exported, len(ids)), dict[Node, Any]()

        def steps_of(given: Any) -> Any:
            if not isinstance(given, Node):
                return self._constant(given)
            return values[given] if given in values else self._constant(evaluate(given))

        values[self._nodes[0]] = ids.expand(self._exported.shape_at(self._nodes[0], len(ids)))
        for node in self._nodes[1:]:
            name = op_name(node)
            if name in LAYOUT_OPS | {"gather"} and name != "copy":
                values[node] = self._moved(node, steps_of, evaluate)
            else:
                values[node] = self._computed(node, steps_of)
        return values[self._nodes[-1]]

    def _moved(self, node: Node, steps_of: Callable[..., Any], evaluate: Evaluator) -> Any:
        def value_of(source: Node) -> Any:
            is_joined = op_name(node) in JOINING_OPS and isinstance(source.meta["val"], Tensor)
            if is_joined or source is node.args[0]:
                return steps_of(source)
            if source in self._nodes:
                raise Unsupported
            return evaluate(source)

        return apply(node, value_of)

    def _computed(self, node: Node, steps_of: Callable[..., Any]) -> Any:
        name, x = op_name(node), steps_of(node.args[0])
        if name == "_to_copy":
            return self._each("ne", x, self._constant(0)) if node.meta["val"].dtype == torch.bool else x
        if name in _SCANS:
            axis: Any = node.args[1]
            running = accumulate(x.unbind(axis), lambda so_far, each: self._each(_SCANS[name], so_far, each))
            scanned = torch.stack(list(running), axis)
            return [scanned, scanned] if name == "cummax" else scanned  # its places would fail the trials
        if name not in FUNCTIONS or node.kwargs:
            raise Unsupported
        return self._each(name, *map(steps_of, node.args))

    def _constant(self, value: Any) -> Tensor:
        numbers = torch.as_tensor(value).long()
        return torch.tensor([self._add("number", each) for each in numbers.flatten().tolist()]).view(
            numbers.shape
        )

    def _each(self, function: str, *operands: Tensor) -> Tensor:
        stacked = torch.stack(torch.broadcast_tensors(*operands), -1)
        made = [self._folded(function, each) for each in stacked.view(-1, len(operands)).tolist()]
        return torch.tensor(made, dtype=torch.long).view(stacked.shape[:-1])

    def _folded(self, function: str, operands: Sequence[int]) -> int:
        if any(self._steps[each][0] != "number" for each in operands):
            return self._add(function, *operands)
        return self._add(
            "number", int(computed(function, *(torch.tensor(self._steps[each][1]) for each in operands)))
        )

    def _add(self, *step: Any) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self._steps)
            self._steps.append(step)
        return self._numbers[step]

    def _pruned(self, window: int, results: Sequence[int]) -> Hash:
        needed = set(results)
        for number, (function, *operands) in reversed(list(enumerate(self._steps))):
            if number in needed and function in FUNCTIONS:
                needed.update(operands)
        places = {number: place for place, number in enumerate(sorted(needed))}
        steps = (
            (function, *(map(places.get, operands) if function in FUNCTIONS else operands))
            for function, *operands in map(self._steps.__getitem__, places)
        )
        return Hash(window, tuple(steps), tuple(places[each] for each in results))
