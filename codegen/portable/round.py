"""Runs a program's round on one sequence, in a form that `torch.export` can trace."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specc.codegen.portable import tensors
from specc.codegen.portable.chain import Chain
from specc.ir.graph import is_weight, outputs, weight_of
from specc.ir.ops.round.drafting import Span


class PortableRound:
    """The ops that read the round's tables are its methods, and it holds what they would have written there.

    `given` has the inputs and the weights, by name. With a `next_token`, the rows are a chunk of a prompt.
    """

    def __init__(self, given: Mapping[str, Tensor]) -> None:
        self._given, self._is_prefill = given, "next_token" in given
        self._tokens = tokens = given["tokens" if self._is_prefill else "block"]
        count = given["length"] if self._is_prefill else torch.full([1], len(tokens))
        self._rows = Chain(given["position"], count, len(tokens))
        self._scored = 1 if self._is_prefill else len(tokens)
        scored = (count - self._scored + torch.arange(self._scored)).clamp(0, len(tokens) - 1)
        self.values: dict[str, Any] = {
            **given,
            "rows": self._rows,
            "tokens": tokens[:, None],
            "scored": scored[:, None],
        }
        self._is_drafting = (given["next_token"] < 0).long() if self._is_prefill else torch.full([1], 1)
        self._block: list[Tensor] = []

    def run(self, graph: Graph) -> None:
        made: dict[Node, Any] = {}
        for node in graph.nodes:
            if is_weight(node):
                made[node] = self._given[weight_of(node).name]
            elif node.op == "placeholder":
                made[node] = self.values.get(str(node.target))
            elif node.op == "call_function":
                made[node] = self._call(node.target, *map_arg(node.args, made.__getitem__))
        self.values |= {name: made[node] for name, node in outputs(graph).items()}
        self.values["block"] = torch.cat(self._block) if self._block else self.values["block"]

    def _call(self, op: Any, *arguments: Any) -> Any:
        """An op runs as the method or the function in `tensors` of its name, or else as its definition."""
        if getattr(op, "is_composite", False):
            return op.definition(*arguments, call=self._call)
        if own := getattr(self, op.__name__, None) or getattr(tensors, op.__name__, None):
            return own(*arguments)
        return op(*(each.table() if isinstance(each, Chain) else each for each in arguments))

    def pick(self, logits: Tensor, rows: Chain, *tables: Any) -> tuple[Tensor, None]:
        scored = tables[-2]
        positions = rows.positions if scored is None else rows.first + scored[:, 0]
        return tensors.choose(logits, positions + 1, self._given["temperature"], self._given["seed"]), None

    def accept(self, history: Tensor, picks: Tensor, *_: Any) -> tuple[Tensor, None, Tensor, None]:
        picks = picks[:, 0]
        if self._is_prefill:
            kept, count = self._rows.count, self._is_drafting
            newest = torch.where(count > 0, picks, self._given["next_token"])
        else:
            kept = count = tensors.leading((picks[:-1] == self._tokens[1:])[None]) + 1
            newest = picks.index_select(0, count - 1)
        self._anchor = self._rows.first + kept
        self._block = [newest]
        absorbed = torch.minimum(self._given["absorbed"], self._anchor)
        self.values |= {"count": count, "position": self._anchor, "absorbed": absorbed}
        return Chain(self._anchor, torch.full([1], 1), 1).written(history, newest[:, None]), None, picks, None

    def chain_rows(
        self, outcome: None, rows: Chain, history: Tensor, page_table: None, span: Span, capacity: int
    ) -> tuple[None, Chain, Tensor]:
        first = {"accepted": rows.first, "unread": self.values["absorbed"], "anchor": self._anchor}[
            span.start
        ]
        end = self._anchor + (self._is_drafting * (span.drafts + span.extra) if span.drafts else span.extra)
        chain = Chain(first, end - first, span.capacity(rows.size, 1))
        if not span.drafts:
            self.values["absorbed"] = end
        if span.start == "accepted":
            return None, chain, torch.arange(chain.size)[:, None]
        return (
            None,
            chain,
            torch.where((chain.positions <= self._anchor)[:, None], chain.read(history), span.filler),
        )

    def step_rows(self, history: Tensor, *arguments: Any) -> tuple[Tensor, Chain]:
        rows = Chain(self._anchor + arguments[-2], self._is_drafting, 1)
        return rows.written(history, self._block[-1][:, None]), rows

    def append_candidates(self, *arguments: Any) -> tuple[None, None, None]:
        rows, tokens, is_absorbed = *arguments[3:5], arguments[-1]
        self._block.append(tokens[:, 0].long())
        if is_absorbed:
            self.values["absorbed"] = torch.where(rows.count > 0, rows.first + 1, self.values["absorbed"])
        return None, None, None

    # A chain has nothing to move or to choose among, and there are no log-probabilities and no table.

    def misplaced_rows(self, *_: Any) -> None:
        return None

    def move_entries(self, cache: Tensor, *_: Any) -> Tensor:
        return cache

    def logprobs(self, *_: Any) -> tuple[None, None]:
        return None, None

    def no_candidates(self, *_: Any) -> tuple[None, None]:
        return None, None

    def likeliest_tokens(self, *_: Any) -> tuple[None, None]:
        return None, None

    def recycle(self, *_: Any) -> None:
        return None

    def grow_tree(self, *_: Any) -> tuple[None, ...]:
        return (None,) * 5
