"""`specc train`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from specc.cli import arguments
from specc.cli.arguments import in_panel
from specc.cli.terminal import note, progress_bar, write_json
from specc.frontend.sources.kinds import refuse_non_model
from specc.frontend.sources.location import locate
from specc.training.options import TrainingOptions


def train(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A Hub id, a folder or a file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write, or the run to resume.")
    ],
    kind: Annotated[
        str | None, typer.Option(metavar="dflash|dspark|peagle|eagle3", help="What to train.")
    ] = None,
    init: Annotated[str | None, typer.Option(metavar="DRAFTER", help="A released drafter to adapt.")] = None,
    minutes: Annotated[
        float | None,
        typer.Option(metavar="M", help="The time for answers and training. By default 60, unless --steps."),
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Stop after this many steps.")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="By default, a GPU if there is one.")
    ] = None,
    threads: arguments.Threads = None,
    seed: Annotated[
        int, typer.Option(metavar="S", help="Of the answers, the first weights and the batches.")
    ] = 0,
    tokenizer: arguments.Tokenizer = None,
    trust_code: arguments.TrustCode = False,
    as_json: arguments.AsJson = False,
    prompts: Annotated[
        list[Path] | None,
        in_panel("Data", "FILE", "Text, JSON Lines, CSV, or a folder of them. May be repeated."),
    ] = None,
    invent: Annotated[
        int | None,
        in_panel("Data", "N", "Prompts that the target writes. By default 20000, or none with --prompts."),
    ] = None,
    regenerate: Annotated[
        bool,
        typer.Option("--regenerate", help="Ignore the answers that the data has.", rich_help_panel="Data"),
    ] = False,
    writer: Annotated[
        str, in_panel("Data", "specc|transformers", "What runs the target as it writes.")
    ] = TrainingOptions.writer,
    temperature: Annotated[
        float, in_panel("Data", "T", "Of every other answer; the rest are greedy.")
    ] = TrainingOptions.temperature,
    answer_tokens: Annotated[
        int, in_panel("Data", "N", "The most tokens in a written answer.")
    ] = TrainingOptions.answer_tokens,
    max_length: Annotated[
        int, in_panel("Data", "N", "The most tokens in a prompt and its answer.")
    ] = TrainingOptions.max_length,
    held_out: Annotated[
        int, in_panel("Data", "N", "Prompts kept for validation, at most a fifth.")
    ] = TrainingOptions.held_out,
    chat_template_kwargs: arguments.TemplateKwargs = None,
    layers: Annotated[
        int | None, in_panel("Shape", "N", "By default a tenth of the target's, and 1 for eagle3.")
    ] = None,
    width: Annotated[
        int | None, in_panel("Shape", "N", "Of each layer's MLP. By default, twice the hidden size.")
    ] = None,
    block: Annotated[int | None, in_panel("Shape", "K", "Drafts a round. By default, 7.")] = None,
    vocabulary: Annotated[
        int | None, in_panel("Shape", "N", "Tokens that it can draft. By default, a quarter.")
    ] = None,
    markov_rank: Annotated[int | None, in_panel("Shape", "N", "The width of dspark's serial head.")] = None,
    window: Annotated[
        int | None, in_panel("Shape", "N", "How far back it attends. By default, 1024.")
    ] = None,
    taps: Annotated[
        str | None, in_panel("Shape", "2,10,18", "The states it reads: each after that many layers.")
    ] = None,
    start: Annotated[
        str | None,
        in_panel("Shape", "copying|random", "The first weights. By default peagle starts out copying."),
    ] = None,
    slim: Annotated[
        bool,
        typer.Option(
            "--slim", help="Store a peagle without the target's embedding.", rich_help_panel="Shape"
        ),
    ] = False,
    loss: Annotated[
        str, in_panel("Steps", "kl|ce|mixed|tv", "The target's distribution, its pick, both, or DSpark's.")
    ] = TrainingOptions.loss,
    position_weights: Annotated[
        str, in_panel("Steps", "decay|survival", "A fixed decay, or the tokens that hang on each draft.")
    ] = TrainingOptions.position_weights,
    optimizer: Annotated[
        str, in_panel("Steps", "muon|adamw", "For the layers' matrices.")
    ] = TrainingOptions.optimizer,
    learning_rate: Annotated[
        float | None, in_panel("Steps", "R", "By default, from the hidden size.")
    ] = None,
    anchors: Annotated[
        int, in_panel("Steps", "N", "The most anchors in one text in a step.")
    ] = TrainingOptions.anchors,
    batch: Annotated[
        int | None,
        in_panel("Steps", "N", "Anchors a step in each process. By default 256, or 2048 on a GPU."),
    ] = None,
    cache_gb: Annotated[
        float, in_panel("Steps", "GB", "Disk, or a GPU's memory, for keeping the target's states.")
    ] = TrainingOptions.cache_gb,
) -> None:
    """Train a drafter for a target. Run the same command again to resume."""
    given = {
        name: value for name, value in context.params.items() if name not in ("target", "output", "as_json")
    }
    given |= {
        "prompts": prompts or [],
        "taps": None if taps is None else arguments.parse_ids(taps, "--taps"),
        "chat_template_kwargs": arguments.parse_template_kwargs(chat_template_kwargs or "{}"),
    }
    options = TrainingOptions(**given)
    locate(target, weights=False)
    refuse_non_model(target)
    entries = options.read_prompts()
    with progress_bar("Reading the target", shown=os.environ.get("RANK", "0") == "0") as progress:
        from specc.training import run  # imports torch

        summary = run.train(target, output, options, run.Reporter(note, progress), entries)
    if summary is not None:
        if as_json:
            write_json(summary)
        note(_next_step(summary["history"][-1]["acceptance"][0], target, output))


def _next_step(first_accepted: float, target: str, output: Path) -> str:
    from specc.compiler.probe import NEAR_ZERO  # imports torch

    if first_accepted < NEAR_ZERO:
        return (
            f"specc: warning: only {first_accepted:.0%} of held-out first drafts were accepted, "
            "too few to make decoding faster; train with more --minutes or --steps, or on more prompts"
        )
    return f"Try: specc compile {shlex.quote(target)} --draft {shlex.quote(str(output))}"
