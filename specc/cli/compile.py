"""`specc compile`."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from specc.api import checked_threads
from specc.cli.arguments import Threads
from specc.cli.compile_options import settings_of, with_compile_options
from specc.cli.inspect import summary_fields
from specc.cli.models import DRAFT_HELP, warn_of_poor_drafter
from specc.cli.terminal import note, progress_bar, write_fields
from specc.compiler.artifacts import compile_artifact
from specc.compiler.drafter_names import AUTO, keyword_of, released_drafter
from specc.compiler.settings import OPTIONS
from specc.frontend.sources.location import base_name, hub_id

_MODEL_FILE_SUFFIXES = {".pt", ".pt2", ".pth", ".bin", ".safetensors", ".gguf"}


@with_compile_options(*OPTIONS)
def compile_(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, a folder or a file.")],
    draft: Annotated[str | None, typer.Option(metavar="DRAFTER", help=DRAFT_HELP)] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="The folder to write. By default, NAME.specc."),
    ] = None,
    threads: Threads = None,
    **options: Any,
) -> None:
    """Compile a model and its drafter into an artifact."""
    started, settings, output = time.monotonic(), settings_of(options), output or default_output(model)
    with progress_bar("Finding the models") as progress:
        artifact, is_new = compile_artifact(
            model, draft, output, settings, progress, threads=checked_threads(threads)
        )
    write_fields(summary_fields(artifact))
    warn_of_poor_drafter(artifact)
    _mention_other_drafters(model, draft, artifact.metadata.drafter.kind)
    example = '"Why is the sky blue?"' if "tokenizer.json" in artifact.metadata.files else "--ids 1,2,3"
    outcome = f"Compiled in {time.monotonic() - started:.0f} s" if is_new else "Already up to date"
    note(f"{outcome}. Try: specc run {shlex.quote(str(output))} {example}")


def _mention_other_drafters(model: str, draft: str | None, kind: str) -> None:
    if draft is None and (released := released_drafter(model)):
        note(f"A drafter has been released for this model: add --draft {released}, or --draft auto.")
    elif keyword_of(draft) == AUTO and kind == "ngram":
        note("No released drafter is known for this model, so it drafts with ngram. `specc train` makes one.")


def default_output(model: str) -> Path:
    path = Path(model)
    if named := hub_id(model):
        path = Path("-".join(filter(None, [base_name(model), Path(named.quantization or "").name])))
    if path.name in ("", ".."):
        path = path.resolve()
    # Not any suffix: the name SmolLM2-1.7B has none.
    return Path(f"{path.stem if path.suffix in _MODEL_FILE_SUFFIXES else path.name}.specc")
