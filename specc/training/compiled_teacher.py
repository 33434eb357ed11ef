"""A target that is not a transformers model, such as a `model.pt`. Only the compiler can find its states."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.nn import functional

from specc.compiler import pipeline
from specc.compiler.compilation import Compilation
from specc.compiler.settings import Settings
from specc.drafters.ngram import Ngram
from specc.frontend.sources.messages import refusal
from specc.frontend.sources.source import Source
from specc.ir import ops
from specc.ir.graph import arguments, calls, is_weight, outputs, type_of, weight_of
from specc.runtime.artifact import open_artifact
from specc.runtime.engine.request import Request
from specc.runtime.errors import SpeccError
from specc.runtime.loading import open_engine
from specc.training.ranks import Ranks
from specc.training.teacher import HEAD_KEYS, Teacher

_WAY_OUT = "draft for it with a small model or ngram"


class _EveryState(Ngram):
    """It never drafts here, but between separate stages the host sees its taps."""

    taps_head_input = True

    def choose_taps(self, target_layers: int) -> tuple[int, ...]:
        return tuple(range(target_layers))


class CompiledTeacher(Teacher):
    """It runs on the CPU, wherever the drafter trains."""

    def __init__(self, source: Source, ranks: Ranks) -> None:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specc-")))
            settings = Settings(fusion="separate", max_draft_tokens=1)
            job = pipeline.run(Compilation(source, _EveryState(), settings, folder))
            view, graph, count = job.view, job.target.graph, job.signature.vocabulary
            if view.embedding is None or view.head is None or not job.target.layers:
                raise refusal(source.name, "has no embedding, layers and head for a drafter to use", _WAY_OUT)
            embedding, head = (each.exact()[:count].to(ranks.device) for each in (view.embedding, view.head))
            super().__init__(source, ranks, embedding, head, view.taps[0].width)
            self.layers, self.context, self.architectures = job.target.layers, job.choices.context, []
            self.attention_heads, self._head = (
                _attention_heads(graph),
                _Head(graph, ranks.device, source.name),
            )
            self._engine = open_engine(open_artifact(folder), torch.get_num_threads())
            stack.callback(self._engine.close)
            self._resources = stack.pop_all()

    def read(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        # Without the last token, since a text may fill the context.
        requests = [Request(row[:-1], max_tokens=1, draft_tokens=0) for row in tokens.tolist()]
        memory, rows = self._engine.rounds.memory, defaultdict[Request, list[Tensor]](list)
        for request in requests:
            self._engine.submit(request)
        while blocks := self._engine.step():
            live = torch.from_numpy(np.concatenate([memory.live(f"tap{i}") for i in (*taps, self.layers)], 1))
            for block, own in zip(blocks, live.split([len(each.tokens) for each in blocks]), strict=True):
                rows[block.request].append(own)
        if error := next((each.error for each in requests if each.error), None):
            raise SpeccError(error)
        states = functional.pad(torch.stack([torch.cat(rows[each]) for each in requests]), (0, 0, 0, 1))
        states = states.to(self.device, self.head.dtype)
        return states[..., : -self.hidden], states[..., -self.hidden :]

    def logits(self, finals: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        return self._head(finals)[:, ids]

    def picks(self, finals: Tensor) -> Tensor:
        return torch.cat([self._head(rows).argmax(-1) for rows in finals.split(2048)])

    def close(self) -> None:
        self._resources.close()


class _Head:
    """The graph from its last matmul on, with whatever bias, scale or cap the logits get."""

    def __init__(self, graph: Graph, device: torch.device, name: str) -> None:
        self._input, self._result = arguments(calls(graph, ops.linear)[-1])[0], outputs(graph)["result0"]
        needed = {self._result}
        for node in reversed(graph.nodes):
            if node in needed and node is not self._input:
                needed.update(node.all_input_nodes)
        if any(node.op == "placeholder" for node in needed):
            raise refusal(name, "has logits that depend on more than its last state", _WAY_OUT)
        self._weights = {node: weight_of(node).exact().to(device) for node in needed if is_weight(node)}
        self._calls = [node for node in graph.nodes if node in needed - {self._input, *self._weights}]

    def __call__(self, finals: Tensor) -> Tensor:
        values: dict[Node, Any] = {self._input: finals.float(), **self._weights}
        for node in self._calls:
            values[node] = node.target(*map_arg(node.args, values.__getitem__))
        return values[self._result]


def _attention_heads(graph: Graph) -> dict[str, int | None]:
    for node in calls(graph, ops.attention):
        queries, heads = type_of(arguments(node)[0]), arguments(node)[4].heads
        sizes = (
            queries.width // heads.key_width,
            heads.count,
            heads.key_width + heads.key_width % 2,
        )  # for RoPE
        return dict(zip(HEAD_KEYS, sizes, strict=True))
    return dict.fromkeys(HEAD_KEYS)
