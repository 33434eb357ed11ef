"""`specc compare`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from specc.api import checked_threads
from specc.cli import arguments
from specc.cli.arguments import in_panel
from specc.cli.terminal import note, progress_bar, write, write_json, write_table
from specc.frontend.sources.location import locate
from specc.runtime.errors import SpeccError
from specc.tools.compare import wording
from specc.tools.compare.options import CompareOptions
from specc.tools.prompts import read_prompts

Listed = list[str] | None


def compare(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, a folder or a file.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the report's files.")],
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="As for bench. By default, three of specc's own.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Use only the first N prompts.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(metavar="N", help="The most tokens in each answer.")
    ] = CompareOptions.max_tokens,
    repeats: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"Answers to each prompt from each variant. By default, {CompareOptions.repeats} or more.",
        ),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help=f"For more repeats while it is too noisy to tell. By default, {CompareOptions.budget:g}; "
            "with --repeats, 0.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="S", help="Of sampled answers, and of the turns.")] = 0,
    device: Annotated[str, typer.Option(metavar="cpu|cuda", help="Where the variants run.")] = "cpu",
    threads: arguments.Threads = None,
    tokenizer: arguments.Tokenizer = None,
    trust_code: arguments.TrustCode = False,
    as_json: arguments.AsJson = False,
    draft: Annotated[Listed, in_panel("Variants", "DRAFTER", "May be repeated. By default, ngram.")] = None,
    fusion: Annotated[Listed, in_panel("Variants", "fused,separate,looped", "By default, all three.")] = None,
    draft_tokens: Annotated[Listed, in_panel("Variants", "4,auto", "Drafts verified a round.")] = None,
    weights: Annotated[Listed, in_panel("Variants", "bf16,f32", "The target's precisions.")] = None,
    backend: Annotated[Listed, in_panel("Variants", "tvm,torch", "By default, the device's own.")] = None,
    without: Annotated[
        Listed, in_panel("Variants", "PASS,...|all", "Passes to leave out, one at a time.")
    ] = None,
    batch: Annotated[Listed, in_panel("Cases", "1,8", "Prompts that are answered at once.")] = None,
    context: Annotated[
        Listed, in_panel("Cases", "256,4096", "Lengths to cut or stretch the prompts to.")
    ] = None,
    temperature: Annotated[Listed, in_panel("Cases", "0,0.7", "By default, greedy.")] = None,
    random_weights: Annotated[
        bool,
        typer.Option(
            "--random-weights", help="Read only the models' configs.", rich_help_panel="Without the weights"
        ),
    ] = False,
    force_acceptance: Annotated[
        float | None, in_panel("Without the weights", "P", "Make each draft right with this chance.")
    ] = None,
) -> None:
    """Build variants of one model, time them in turns, and say which to deploy."""
    options = CompareOptions(
        drafters=list(dict.fromkeys(draft or ["ngram"])),
        fusions=_values(fusion, "--fusion") or None,
        draft_tokens=_values(draft_tokens, "--draft-tokens", arguments.parse_draft_tokens) or None,
        weights=_values(weights, "--weights") or [None],
        backends=_values(backend, "--backend") or [None],
        without=_values(without, "--without"),
        batches=_values(batch, "--batch", int) or [1],
        contexts=_values(context, "--context", int) or [None],
        temperatures=_values(temperature, "--temperature", float) or [0.0],
        device=device,
        max_tokens=max_tokens,
        repeats=CompareOptions.repeats if repeats is None else repeats,
        budget=CompareOptions.budget * (repeats is None) if budget is None else budget,
        seed=seed,
        threads=checked_threads(threads),
        random_weights=random_weights,
        force_acceptance=force_acceptance,
        tokenizer=tokenizer,
        trust_code=trust_code,
    )
    entries = read_prompts(prompts)[:limit] if prompts else []
    locate(model, weights=False)
    with progress_bar("Starting the compiler", animate=False) as progress:
        from specc.tools.compare import run  # imports torch

        report = run.compare(model, entries, options, output.expanduser(), progress)
    note(f"Wrote report.html, report.csv and report.json in {output}.")
    (write_json if as_json else _write_report)(report)
    exact = {each["name"] for each in report["variants"] if each["compile_options"]["backend"] != "torch"}
    rows = (row for case in report["cases"] for row in case["variants"])
    if wrong := next((row["name"] for row in rows if not row["equals_plain"] and row["name"] in exact), None):
        raise SpeccError(
            f"{wrong} differs from its own plain decoding; this is a fault in specc, so please report it"
        )


def _values(given: Listed, flag: str, parse: Callable[[str], Any] = str) -> list[Any]:
    """Joined by commas, or by repeating the option. Each counts once."""
    words = [word.strip() for each in given or () for word in each.split(",") if word.strip()]
    try:
        return list(dict.fromkeys(map(parse, words)))
    except ValueError:
        raise SpeccError(f"{flag} must be numbers joined by commas, not {','.join(words)[:60]!r}") from None


def _write_report(report: dict[str, Any]) -> None:
    write("\n".join([report["verdict"]["text"], *report["verdict"]["reasons"], *report["caveats"], "\n"]))
    for case in report["cases"]:
        write("\n".join([*report["caveats"], f"{case['name']}. Brackets are 95% intervals.", "\n"]))
        for header, cells in ((wording.SPEED, wording.speed_cells), (wording.COST, wording.cost_cells)):
            write_table(header, map(cells, case["variants"]))
            write("\n")
        write("\n".join([*wording.findings(case), "\n"]))
    write(f"{wording.instruction(report)}\n{report['winner']['command']}\n")
