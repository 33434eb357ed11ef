"""`specc bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from specc import api
from specc.cli import arguments
from specc.cli.models import DraftName, ModelName, artifact_for, compiles_models
from specc.cli.terminal import progress_bar, write, write_json, write_table
from specc.tools import bench as benchmark
from specc.tools.prompts import read_prompts


@compiles_models
def bench(
    name: ModelName,
    prompts: Annotated[
        Path, typer.Option(metavar="FILE", help="JSON Lines, CSV, or text with one prompt a line.")
    ],
    max_tokens: Annotated[
        int, typer.Option(metavar="N", help="The most tokens in each output.")
    ] = benchmark.DEFAULT_MAX_TOKENS,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Use only the first N prompts.")
    ] = None,
    draft_tokens: arguments.DraftTokens = "auto",
    tree: arguments.Tree = None,
    temperature: arguments.Temperature = None,
    seed: Annotated[int, typer.Option(metavar="S", help="The seed of every sampled output.")] = 0,
    raw: arguments.Raw = False,
    ignore_eos: arguments.IgnoreEos = False,
    chat_template_kwargs: arguments.TemplateKwargs = None,
    threads: arguments.Threads = None,
    gpu: arguments.Gpu = None,
    as_json: arguments.AsJson = False,
    draft: DraftName = None,
    **compile_options: Any,
) -> None:
    """Time plain against speculative decoding, and check that their outputs are the same."""
    entries = read_prompts(prompts)[:limit]
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "draft_tokens": arguments.parse_draft_tokens(draft_tokens),
        "tree": tree,
        "temperature": temperature,
        "seed": seed,
        "raw": raw,
        "ignore_eos": ignore_eos,
        "chat_template_kwargs": arguments.parse_template_kwargs(chat_template_kwargs),
    }
    api.check_resources(threads)
    artifact = artifact_for(name, draft, compile_options, options)
    with (
        progress_bar("Loading", animate=False) as progress,
        api.open_model(artifact, threads, prefix_cache=False, gpu=gpu) as model,
    ):
        report = benchmark.bench(model, entries, progress=progress, **options)
    if as_json:
        write_json(report | {"threads": threads})
    else:
        _write_report(report)


def _write_report(report: dict[str, Any]) -> None:
    groups = [
        each for key in ("categories", "lengths") if len(report[key]) > 1 for each in report[key].items()
    ]
    write_table(
        ("Category", "Prompts", "Plain\ntok/s", "Speculative\ntok/s", "Speedup", "Range", "Tokens\na round"),
        [_row(name, summary) for name, summary in [*groups, ("all", report)]],
    )
    differing = [str(number) for number, run in enumerate(report["runs"], 1) if not run["identical"]]
    if differing:
        write(f"\nThe output differs from plain decoding for these prompts: {', '.join(differing)}.\n")
    else:
        write("\nEvery output is identical to plain decoding.\n")


def _row(name: str, summary: dict[str, Any]) -> list[str]:
    def figure(key: str, form: str) -> str:
        return "-" if summary[key] is None else form.format(summary[key])

    return [
        name,
        str(summary["prompts"]),
        figure("plain_tokens_per_second", "{:.1f}"),
        figure("tokens_per_second", "{:.1f}"),
        figure("speedup", "{:.2f}x"),
        figure("speedup_spread", "{0[min]:.2f}-{0[max]:.2f}"),
        figure("tokens_per_round", "{:.2f}"),
    ]
