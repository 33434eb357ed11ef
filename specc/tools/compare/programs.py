"""The programs of a comparison, over one capture and one file of weights."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specc.compiler import pipeline
from specc.compiler.artifacts import Progress
from specc.compiler.backends import toolchain
from specc.compiler.compilation import Compilation, SharedWork
from specc.compiler.defaults import draft_count
from specc.compiler.phases import artifact
from specc.compiler.settings import Settings
from specc.drafters.protocol import Drafter
from specc.drafters.reading import read_drafter, stand_in_drafter
from specc.frontend.sources.load import load_source
from specc.frontend.sources.stand_ins import stand_in_source
from specc.passes.round.fuse_round import STRATEGIES
from specc.runtime.artifact import WEIGHTS_FILE, Artifact
from specc.runtime.errors import SpeccError
from specc.tools.compare.options import DEFAULT_LENGTH, MAX_PROGRAMS, CompareOptions


@dataclass(frozen=True)
class Recipe:
    drafter: str
    settings: Settings
    without: str | None = None


@dataclass(frozen=True)
class Compiled:
    recipe: Recipe
    artifact: Artifact
    lengths: list[int | str]  # of drafts, to try


def recipes(options: CompareOptions) -> list[Recipe]:
    """Passes are left out one at a time, under the first strategy."""
    found = list(itertools.islice(_recipes(options), MAX_PROGRAMS + 1))
    if len(found) > MAX_PROGRAMS:
        raise SpeccError(f"that would build over {MAX_PROGRAMS} programs; vary fewer options at once")
    return found


def _recipes(options: CompareOptions) -> Iterator[Recipe]:
    for drafter, weights, backend in itertools.product(options.drafters, options.weights, options.backends):
        first, *others = options.settings(weights, backend)
        yield from (Recipe(drafter, each) for each in (first, *others))
        names = [each.name for each in STRATEGIES[first.fusion].pipeline.passes]
        for name in names if "all" in options.without else options.without:
            if name not in names:
                raise SpeccError(
                    f"{first.fusion} has no pass {name!r}; choose all, or among {', '.join(names)}"
                )
            yield Recipe(drafter, replace(first, passes=[f"-{name}"]), name)


def compile_all(model: Any, options: CompareOptions, folder: Path, progress: Progress) -> list[Compiled]:
    wanted = recipes(options)
    tools = [toolchain(each.settings) for each in wanted]
    progress("Reading the models", 0.0)
    if options.random_weights:
        source = stand_in_source(model, options.tokenizer)
    else:
        source = load_source(model, tokenizer=options.tokenizer, trust_code=options.trust_code)
    drafters = {
        name: stand_in_drafter(name, source)
        if options.random_weights
        else read_drafter(name, source, options.trust_code)
        for name in options.drafters
    }
    lengths = {name: _lengths(name, drafter, options.draft_tokens) for name, drafter in drafters.items()}
    shared, jobs = SharedWork(), []
    for number, (recipe, each) in enumerate(zip(wanted, tools, strict=True)):
        progress(f"Building program {number + 1} of {len(wanted)}", 0.05 + 0.85 * number / len(wanted))
        drafter = drafters[recipe.drafter]
        longest = max((x for x in lengths[recipe.drafter] if isinstance(x, int)), default=0)
        if longest > draft_count(drafter, Settings()):  # else trees keep the size that `compile` gives them
            wanted[number] = replace(recipe, settings=replace(recipe.settings, max_draft_tokens=longest))
        (own := folder / str(number)).mkdir()
        job = Compilation(source, drafter, wanted[number].settings, own, shared)
        job.tools = each
        artifact.choose_kv_cache(pipeline.run(job, pipeline.TO_A_PROGRAM))
        artifact.lower(job)
        jobs.append(job)
    shared.weights.write(folder, lambda done: progress("Packing the weights", 0.9 + 0.1 * done))
    compiled = []
    for recipe, job in zip(wanted, jobs, strict=True):
        os.link(folder / WEIGHTS_FILE, job.folder / WEIGHTS_FILE)
        if not options.random_weights:
            artifact.check_kernels(job)
        compiled.append(
            Compiled(recipe, Artifact.unsealed(job.folder, job.manifest), lengths[recipe.drafter])
        )
    return compiled


def _lengths(name: str, drafter: Drafter, asked: Sequence[int | str] | None) -> list[int | str]:
    most = drafter.draft_counts()[1]
    if most and any(isinstance(each, int) and each > most for each in asked or ()):
        raise SpeccError(f"{name} proposes at most {most} tokens; lower --draft-tokens")
    return list(asked or (min(DEFAULT_LENGTH, most or DEFAULT_LENGTH), "auto"))
