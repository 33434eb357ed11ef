"""Fixes rotary embeddings whose frequencies change as the sequence grows, so that cached keys stay valid."""

import bisect
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

_LONGEST_TABLE = 32768  # unless a context is given


@contextmanager
def fixed_rope(model: object, context: int | None) -> Iterator[None]:
    """Inside, such a layer looks up what it gives for a sequence of `context` tokens.

    With no `context`, its table ends where its frequencies would first change, so it changes no output.
    """
    layers = [each for each in model.modules() if _changes(each)] if isinstance(model, nn.Module) else []
    own = [vars(layer).get("forward") for layer in layers]
    for layer, lookup in zip(layers, [_lookup(layer, context) for layer in layers], strict=True):
        layer.forward = lookup
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            del layer.forward
            if forward:
                layer.forward = forward


def _changes(layer: nn.Module) -> bool:
    """`rope_type` is transformers' attribute: a name, or one for each type of layer."""
    declared = getattr(layer, "rope_type", None)
    kinds = declared.values() if isinstance(declared, dict) else [declared]
    return any(kind == "longrope" or "dynamic" in str(kind) for kind in kinds)


def _lookup(layer: Any, context: int | None) -> Callable[..., Any]:
    layer_types = list(layer.rope_type) if isinstance(layer.rope_type, dict) else [None]
    tables = {each: _table(layer, each, context) for each in layer_types}

    def forward(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        def rows(table: Tensor) -> Tensor:
            return table[0][position_ids].to(x.dtype if table.is_floating_point() else table.dtype)

        return tree_map(rows, tables[layer_type])

    return forward


@torch.no_grad()
def _table(layer: nn.Module, layer_type: str | None, context: int | None) -> Any:
    scratch, options = copy.deepcopy(layer), {"layer_type": layer_type} if layer_type else {}

    def at(positions: Tensor) -> Any:
        scratch(torch.zeros(1), torch.zeros(1, 1, dtype=torch.long), **options)  # forgets any longer sequence
        return scratch(torch.zeros(1), positions[None], **options)

    def second_row(length: int) -> list[Tensor]:
        return [each[0, 0] for each in tree_leaves(at(torch.tensor([1, length - 1])))]

    def has_changed(length: int) -> bool:
        return not all(map(torch.equal, second_row(2), second_row(length)))

    return at(
        torch.arange(context or bisect.bisect(range(_LONGEST_TABLE + 1), False, 2, key=has_changed) - 1)
    )
