"""The whole of `compare`: build, time, and say which variant to compile."""

import random
import shlex
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specc.compiler.artifacts import Progress
from specc.compiler.probe import PROMPTS
from specc.ir.errors import CompileError
from specc.runtime.artifact.plan import machine_name
from specc.runtime.errors import SpeccError
from specc.runtime.executors.machine import usable_cores
from specc.runtime.model import Model
from specc.runtime.text.tokenizer import Tokenizer
from specc.runtime.version import __version__
from specc.tools.bench import encode_entry
from specc.tools.compare import reports
from specc.tools.compare.figures import case_figures
from specc.tools.compare.options import CompareOptions
from specc.tools.compare.programs import compile_all
from specc.tools.compare.repeats import measure
from specc.tools.compare.trials import Trial
from specc.tools.compare.variants import Variant, load_variants
from specc.tools.compare.verdict import verdict
from specc.tools.prompts import PromptEntry

_RANDOM_IDS = 16


def compare(
    model: Any, entries: Sequence[PromptEntry], options: CompareOptions, output: Path, progress: Progress
) -> dict[str, Any]:
    """Writes the report's files, and returns what the JSON one holds."""
    reports.claim(output)
    with ExitStack() as resources:
        scratch = Path(
            resources.enter_context(tempfile.TemporaryDirectory(prefix=reports.SCRATCH, dir=output))
        )
        try:
            programs = compile_all(model, options, scratch, progress)
        except CompileError as error:
            raise SpeccError(str(error)) from error
        variants = load_variants(programs, options.threads, resources)
        first = variants[0].program.model
        tokenizer = (
            Tokenizer.from_file(first.artifact.path / "tokenizer.json") if first.has_tokenizer else None
        )
        prompts = [encode_entry(first, each, {}) for each in entries] or _own_prompts(first)
        trials = [Trial(variants, prompts, each, options) for each in options.cases]
        repeats = measure(trials, options.repeats, options.budget, progress)
        cases = [case_figures(each, tokenizer) for each in trials]
    rates = zip(
        *([row["tokens_per_second"]["value"] for row in case["variants"]] for case in cases), strict=True
    )
    means = dict(zip(variants, map(statistics.geometric_mean, rates), strict=True))
    winner = max(means, key=means.__getitem__)
    report: dict[str, Any] = {
        "format": reports.FORMAT,
        "format_version": reports.FORMAT_VERSION,
        "specc_version": __version__,
        "target": first.artifact.metadata.target.name,
        "machine": f"{machine_name()}, {options.device}, {options.threads or usable_cores()} threads",
        "caveats": options.caveats,
        "max_tokens": options.max_tokens,
        "repeats": repeats,
        "seed": options.seed,
        "variants": [_described(each) for each in variants],
        "cases": cases,
        "winner": {
            "name": winner.name,
            "draft_tokens": winner.draft_tokens,
            "command": _command(model, winner, options),
        },
    }
    report["verdict"] = verdict(report)
    reports.write(output, report)
    return report


def _own_prompts(model: Model) -> list[list[int]]:
    if model.has_tokenizer:
        return [model.encode(each) for each in PROMPTS]
    manifest, chooser = model.artifact.metadata, random.Random(0)
    length = min(_RANDOM_IDS, manifest.options.context // 2)
    return [chooser.choices(range(manifest.target.vocabulary), k=length) for _ in PROMPTS]


def _described(variant: Variant) -> dict[str, Any]:
    return {
        "name": variant.name,
        "drafter": variant.program.model.artifact.metadata.drafter.name if variant.draft_tokens else None,
        "draft_tokens": variant.draft_tokens,
        "plain": variant.plain and variant.plain.name,
        "without": variant.program.recipe.without,
        "compile_options": asdict(variant.program.options),
    }


def _command(model: Any, winner: Variant, options: CompareOptions) -> str:
    recipe, chosen = winner.program.recipe, winner.program.options
    flags = {
        "draft": recipe.drafter if winner.draft_tokens else None,
        "fusion": chosen.fusion,
        "weights": recipe.settings.weights,
        "backend": recipe.settings.backend,
        "device": None if options.device == "cpu" else options.device,
        "max-draft-tokens": winner.draft_tokens and recipe.settings.max_draft_tokens,
        "passes": recipe.without and f"default,-{recipe.without}",
        "tokenizer": options.tokenizer,
    }
    words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    return shlex.join(["specc", "compile", str(model), *words, *["--trust-code"] * options.trust_code])
