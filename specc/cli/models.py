"""The MODEL of `run`, `serve` and `bench`: an artifact, or a model that is compiled into the cache."""

import glob
import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from specc.api import drafter_warnings
from specc.cli.compile_options import flag_of, settings_of, with_compile_options
from specc.cli.terminal import note, progress_bar
from specc.compiler.artifacts import cached_artifact
from specc.compiler.settings import MAX_CONTEXT
from specc.frontend.sources import layout
from specc.frontend.sources.location import hub_id, public_name
from specc.ir.limits import MAX_DRAFTS
from specc.runtime.artifact import MANIFEST, WEIGHTS_FILE, Artifact, open_artifact
from specc.runtime.artifact.sealing import is_artifact
from specc.runtime.errors import SpeccError
from specc.runtime.options import Limits, parse_options

_PANEL = "For a model that is not compiled yet"
_ANY_MODEL = Limits(1 << 31, MAX_CONTEXT, MAX_DRAFTS, MAX_DRAFTS, end_ids=(), has_tokenizer=True)
_MODEL_FILES = (layout.CONFIG, layout.ADAPTER_CONFIG)

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An ARTIFACT; or a Hub id (OWNER/NAME), folder or file, which is compiled once and cached.",
    ),
]
DRAFT_HELP = "A released drafter, a small LM, mtp, ngram or auto. By default, MODEL's MTP head or else ngram."
DraftName = Annotated[str | None, typer.Option(metavar="DRAFTER", help=DRAFT_HELP, rich_help_panel=_PANEL)]
compiles_models = with_compile_options("weights", "device", "context", "tokenizer", panel=_PANEL)


def artifact_for(
    model: str, draft: str | None, options: Mapping[str, Any], generation: Mapping[str, Any]
) -> Artifact:
    """The options of `generation` are checked before any compiling."""
    if not is_source(model):
        artifact = open_artifact(model)
        if given := [name for name, value in {"draft": draft, **options}.items() if value is not None]:
            raise SpeccError(f"{model} is compiled already; leave {flag_of(given[0])} out, or name its model")
        return artifact
    settings = settings_of(options)
    parse_options(generation, _ANY_MODEL)
    with ExitStack() as stack:
        bars: list[Any] = []

        def progress(label: str, fraction: float) -> None:
            if not bars:
                note(f"Compiling {public_name(model)}. The result is kept for next time: see `specc cache`.")
                bars.append(stack.enter_context(progress_bar(label)))
            bars[0](label, fraction)

        artifact = cached_artifact(model, draft, settings, progress)
    warn_of_poor_drafter(artifact)
    return artifact


def warn_of_poor_drafter(artifact: Artifact) -> None:
    for warning in drafter_warnings(artifact):
        note(f"specc: warning: {warning}")


def is_source(name: str) -> bool:
    """False for an artifact, and for whatever may be a mistyped one, which must not reach the Hub."""
    with suppress(OSError, ValueError):
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (it never raises)
        if path.is_dir():
            return not is_artifact(path) and any(
                each.name in _MODEL_FILES or each.suffix in (*layout.WEIGHT_SUFFIXES, ".gguf")
                for each in path.iterdir()
                if each.name != WEIGHTS_FILE  # of an artifact that has lost its manifest
            )
        if path.exists():
            return not is_artifact(path.parent)
        has_namesake = any(Path().glob(f"*/{glob.escape(path.name)}/{MANIFEST}"))
        return (named := hub_id(name)) is not None and "/" in named.repo and not has_namesake
    return False
