"""Runs a graph after each pass, on one short sequence, and compares its results with those before."""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from specc.ir.graph import is_weight, outputs, type_of, weight_of
from specc.ir.types import Type
from specc.passes.rules import Pass
from specc.runtime.artifact.tables import Outcome, Sampling, SequenceField

_ROWS, _SCORED, _PAGES, _DRAFTS, _TOKENS = 4, 2, 3, 3, 40
_TOLERANCE = 2e-3  # of the largest value in a result


class NumberCheck:
    """Weights and caches are unrounded, so that only the pass can make a difference."""

    def __init__(self) -> None:
        self._expected: dict[str, Tensor] = {}

    def __call__(self, name: str, graph: Graph, last: Pass | None, matches: int) -> None:
        found = _results(graph)
        for key, expected in self._expected.items() if last else ():
            if last and last.changes_caches and type_of(outputs(graph)[key]).extent == "pages":
                continue
            scale = float(expected.float().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
            allowed = _TOLERANCE * scale * expected.is_floating_point()
            if found[key].shape != expected.shape or not found[key].allclose(expected, 0, allowed, True):
                raise ValueError(f"it changed the values of the result {key}")
        self._expected = found


@torch.no_grad()
def _results(graph: Graph) -> dict[str, Tensor]:
    values: dict[Node, Any] = {}

    def value(node: Node) -> Any:
        return weight_of(node).values() if is_weight(node) else values[node]

    kept = outputs(graph)
    most = type_of(kept["drafts"]).width if "drafts" in kept else 0
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = _example(str(node.target), type_of(node), min(most, _DRAFTS))
        elif node.op == "call_function":
            values[node] = node.target(*map_arg(node.args, value))
    return {name: value(node) for name, node in kept.items()}


def _example(name: str, type_: Type, drafts: int) -> Tensor:
    """A prompt that has just been read whole, with no sampling options."""
    tables: dict[str, Any] = {
        "rows": [[0, i, i, i - 1] for i in range(_ROWS)],
        "scored": [[i, 0] for i in range(_ROWS - _SCORED, _ROWS)],
        "slot_table": [[0, 0, 0, _ROWS, 0, 0]],
        "page_table": [[min(i, _PAGES - 1) for i in range(type_.width)]],
    }
    fields: dict[str, dict[Any, int]] = {
        "sequences": {
            SequenceField.ROW_COUNT: _ROWS,
            SequenceField.SCORED_COUNT: _SCORED,
            SequenceField.PROMPT_LENGTH: _ROWS,
        },
        "sampling": {Sampling.TOP_P: 1, Sampling.REPETITION_PENALTY: 1},
        "outcome": {
            Outcome.COUNT: 1,
            Outcome.ANCHOR: _ROWS,
            Outcome.LAST_ROW: _ROWS - 1,
            Outcome.DRAFT_STEPS: drafts,
        },
    }
    tables |= {
        key: [[each.get(i, 0) for i in range(type_.width)]] for key, each in fields.items() if key == name
    }
    if name in tables:
        return torch.tensor(tables[name], dtype=getattr(torch, type_.dtype))
    shape = {"rows": _ROWS, "scored": _SCORED, "pages": _PAGES}.get(type_.extent or "", 1), type_.width
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if type_.dtype == "int32":
        return torch.randint(_TOKENS, shape, generator=generator, dtype=torch.int32)
    return torch.randn(shape, generator=generator)
