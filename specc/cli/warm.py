"""`specc warm`."""

from pathlib import Path
from typing import Annotated

import typer

from specc import api
from specc.cli import arguments
from specc.cli.terminal import note, progress_bar
from specc.tools import warm as warming
from specc.tools.prompts import read_prompts


def warm(
    artifact: arguments.ArtifactPath,
    prompts: Annotated[
        Path, typer.Option(metavar="FILE", help="JSON Lines, CSV, or text with one prompt a line.")
    ],
    tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="Stop once the answers have this many tokens.")
    ] = warming.DEFAULT_TOKENS,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens in each answer.")
    ] = warming.DEFAULT_MAX_TOKENS,
    raw: arguments.Raw = False,
    threads: arguments.Threads = None,
    gpu: arguments.Gpu = None,
) -> None:
    """Fill an artifact's draft table from the model's own answers. It then holds pieces of that text."""
    entries = read_prompts(prompts)
    with progress_bar("Loading", animate=False) as progress, api.load(artifact, threads, gpu=gpu) as model:
        info = warming.warm(model, entries, tokens, progress, max_tokens=max_tokens, raw=raw)
    note(f"The draft table of {artifact} has now seen {info.tokens:,} tokens.")
