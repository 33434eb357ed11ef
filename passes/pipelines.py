"""The order in which passes run, and its spelling as text."""

import importlib
import runpy
from collections.abc import Sequence
from dataclasses import dataclass

from specc.ir.errors import CompileError
from specc.passes.model.cache_latent import cache_latent
from specc.passes.model.fold_epilogues import fold_into_linear, fold_into_norm
from specc.passes.model.fuse_pointwise import fuse_pointwise
from specc.passes.model.merge_projections import merge_projections
from specc.passes.model.raise_norm import raise_norm
from specc.passes.model.raise_rope import raise_rope
from specc.passes.model.select_rows_early import select_rows_early
from specc.passes.model.share_duplicates import share_duplicates
from specc.passes.round.fold_mask_rows import fold_mask_rows
from specc.passes.round.fuse_picks import fuse_head_and_pick, pick_among_few
from specc.passes.round.gather_taps import gather_taps, merge_norms
from specc.passes.round.share_weights import share_weights
from specc.passes.rules import Pass

# Raising reads single ops, which fusing hides.
_RAISE = (cache_latent, share_duplicates, raise_norm, raise_rope)
_FUSE = (fuse_pointwise, fold_into_linear, fold_into_norm, merge_projections, merge_norms)
SINGLE_MODEL_PASSES = (*_RAISE, *_FUSE, select_rows_early, pick_among_few)
# These take a compiler that sees the whole round.
JOINT_PASSES = (share_weights, gather_taps, fold_mask_rows, fuse_head_and_pick)
BUILT_IN = {each.name: each for each in (*SINGLE_MODEL_PASSES, *JOINT_PASSES)}
MAX_PASSES = 256
_DEFAULT = "default"


@dataclass(frozen=True)
class Pipeline:
    passes: tuple[Pass, ...]

    def on(self, scope: str) -> list[Pass]:
        return [each for each in self.passes if scope in each.on]

    def changed(self, items: str | Sequence[str | Pass]) -> "Pipeline":
        """An item adds a pass, `default` adds all of these, and `-name` takes one out again."""
        items = (
            [each.strip() for each in items.split(",") if each.strip()] if isinstance(items, str) else items
        )
        if not isinstance(items, list | tuple) or not all(isinstance(each, str | Pass) for each in items):
            raise CompileError("passes must be text, or a list of names and passes")
        if len(items) > MAX_PASSES:
            raise CompileError(f"--passes has {len(items)} items; give at most {MAX_PASSES}")
        only_removes = items and all(isinstance(each, str) and each.startswith("-") for each in items)
        passes = list(self.passes) if only_removes else []
        for item in items:
            if isinstance(item, Pass):
                passes.append(item)
            elif item == _DEFAULT:
                passes += self.passes
            elif item.startswith("-"):
                if not any(each.name == item[1:] for each in passes):
                    _built_in(item[1:])
                passes = [each for each in passes if each.name != item[1:]]
            else:
                passes.append(_imported(item) if ":" in item else _built_in(item))
        return Pipeline(tuple(passes))


def _built_in(name: str) -> Pass:
    if name not in BUILT_IN:
        raise CompileError(
            f"there is no pass {name[:80]!r}; choose among {', '.join(BUILT_IN)}, or give FILE.py:NAME"
        )
    return BUILT_IN[name]


def _imported(item: str) -> Pass:
    place, _, name = item.rpartition(":")
    try:
        values = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except Exception as error:
        raise CompileError(
            f"cannot import {place}: {type(error).__name__}: {error}; mend it, or correct --passes"
        ) from error
    if not isinstance(values.get(name), Pass):
        raise CompileError(f"{place} has no pass {name!r}; name a function under @rewrite or @graph_pass")
    return values[name]
