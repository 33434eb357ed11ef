"""specc and llama.cpp on the same prompts, taking turns. Each run adds a row; see docs/performance.md."""

import argparse
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import contenders
from contenders import Contender, Run
from report import print_table, ratios, spread, with_range

import specc
from specc.runtime.executors.machine import usable_cores
from specc.tools.prompts import read_prompts

NAMES = OURS_PLAIN, OURS, THEIRS_PLAIN, THEIRS = (
    "specc, plain",
    "specc",
    "llama.cpp, plain",
    "llama.cpp, best",
)
_LOOKUP = "--spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}".format
_MODEL = "--spec-draft-n-max {} --spec-draft-p-min {}".format
LOOKUP_SETTINGS = [f"--spec-type ngram-simple {_LOOKUP(*each)}" for each in ((2, 3), (3, 7), (5, 11))]
LOOKUP_SETTINGS += ["--spec-type ngram-map-k", "--spec-type ngram-mod"]
MODEL_SETTINGS = [
    f"--spec-type draft-simple {_MODEL(*each)}" for each in ((3, 0), (3, 0.5), (7, 0.6), (7, 0.8))
]
MODEL_SETTINGS += [
    f"--spec-type ngram-simple,draft-simple {_LOOKUP(3, 7)} {_MODEL(3, 0.5)}",
    LOOKUP_SETTINGS[1],
]
PREFILL_TOKENS, PREFILL_REPEATS = 128, 3


def race(field: Mapping[str, Contender], prompts: Sequence[list[int]], count: int) -> dict[str, list[Run]]:
    """Each prompt is run by all before the next, and a different one starts each time."""
    names = list(field)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for contender in field.values():
        contender(prompts[0][:16], 4)
    for i, prompt in enumerate(prompts):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            runs[name].append(field[name](prompt, count))
    return runs


def rate(runs: Sequence[Run]) -> float:
    return sum(run.decoded for run in runs) / sum(run.decode_seconds for run in runs)


def llama(arguments: argparse.Namespace, setting: str = "") -> Any:
    flags = setting.split() + (["-md", arguments.draft_gguf] if "draft-simple" in setting else [])
    return contenders.llama_cpp(arguments.llama_server, arguments.gguf, usable_cores(), flags)


def best_setting(arguments: argparse.Namespace, prompts: Sequence[list[int]]) -> str:
    with ExitStack() as servers:
        settings = MODEL_SETTINGS if arguments.draft_gguf else LOOKUP_SETTINGS
        field = {each: servers.enter_context(llama(arguments, each)) for each in settings}
        runs = race(field, prompts[: arguments.sweep], arguments.max_tokens // 2)
    print_table(["llama.cpp's setting", "Tokens/s"], [[name, f"{rate(runs[name]):.1f}"] for name in runs])
    return max(runs, key=lambda name: rate(runs[name]))


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    model = specc.load(arguments.artifact, prefix_cache=False)
    prompts = [model.encode(each.prompt) for each in read_prompts(arguments.prompts)[: arguments.limit]]
    text = ([token for prompt in prompts for token in prompt] * PREFILL_TOKENS)[:PREFILL_TOKENS]
    setting = best_setting(arguments, prompts)
    with llama(arguments) as plain, llama(arguments, setting) as best:
        ours = contenders.ours(model, 0), contenders.ours(model, "auto")
        field = dict(zip(NAMES, (*ours, plain, best), strict=True))
        prefill = race({name: field[name] for name in NAMES[::2]}, [text] * PREFILL_REPEATS, 1)
        runs = race(field, prompts, arguments.max_tokens)
    same = {
        name: [x.token_ids == y.token_ids for x, y in zip(runs[name], runs[plain], strict=True)]
        for name, plain in ((OURS, OURS_PLAIN), (THEIRS, THEIRS_PLAIN))
    }
    # A peer's best includes its plain decoding, prompt by prompt.
    pairs = zip(runs[THEIRS], runs[THEIRS_PLAIN], strict=True)
    best_runs = [max(pair, key=lambda run: run.decoded and rate([run])) for pair in pairs]
    runs[THEIRS] = max(best_runs, runs[THEIRS_PLAIN], key=rate)
    timed = [i for i in range(len(prompts)) if all(each[i].decoded for each in runs.values())]
    return {
        "setting": setting,
        "rates": {name: rate(each) for name, each in runs.items()},
        "by_prompt": {name: [rate([each[i]]) for i in timed] for name, each in runs.items()},
        "prefill": {
            name: [len(text) / x.first_token_seconds for x in each] for name, each in prefill.items()
        },
        "same": same,
    }


def print_tables(results: Mapping[str, Any]) -> None:
    def over(result: Any, name: str, base: str) -> str:
        each = ratios(result["by_prompt"][name], result["by_prompt"][base])
        return with_range(result["rates"][name] / result["rates"][base], each)

    speeds, comparisons = [], []
    for label, each in results.items():
        same = (f"{sum(flags)} of {len(flags)}" for flags in each["same"].values())
        speeds.append([label, *(f"{each['rates'][name]:.1f}" for name in NAMES), *same])
        pairs = (OURS_PLAIN, THEIRS_PLAIN), (OURS, THEIRS_PLAIN), (OURS, THEIRS)
        comparisons.append(
            [label, spread(ratios(*each["prefill"].values())), *(over(each, *x) for x in pairs)]
        )
    print_table(["Tokens/s", *NAMES, "specc's ids unchanged", "llama.cpp's"], speeds)
    print_table(["specc over llama.cpp", "Prefill", "Plain", "Over its plain", "Over its best"], comparisons)


def plot(results: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, models = Figure(figsize=(10, 3.6), layout="constrained"), dict[str, dict[str, Any]]()
    for label, each in results.items():
        model, _, weights = label.rpartition(", ")
        models.setdefault(model, {})[weights] = each["rates"]
    colours = {THEIRS_PLAIN: "#c8c8c8", THEIRS: "#808080", OURS_PLAIN: "#9ecae1", OURS: "#08519c"}
    for axes, (model, rates) in zip(
        figure.subplots(1, len(models), squeeze=False)[0], models.items(), strict=True
    ):
        for i, (name, colour) in enumerate(colours.items()):
            places = [at + (i - 1.5) * 0.22 for at in range(len(rates))]
            bars = axes.bar(places, [each[name] for each in rates.values()], 0.22, color=colour, label=name)
            axes.bar_label(bars, fmt="%.3g", fontsize=8)
        axes.set(
            title=model, ylabel="Tokens/s", xticks=range(len(rates)), xticklabels=list(rates), ymargin=0.1
        )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    for name in ("--prompts", "--llama-server", "--gguf"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--draft-gguf", type=Path, help="without one, llama.cpp drafts by lookup")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a folder for the rows and the chart"
    )
    parser.add_argument("--limit", type=int, help="use only the first prompts")
    parser.add_argument("--sweep", type=int, default=4, help="prompts on which to choose llama.cpp's setting")
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    manifest, saved = (
        json.loads((arguments.artifact / "manifest.json").read_text()),
        arguments.output / "peers.json",
    )
    results = json.loads(saved.read_text()) if saved.exists() else {}
    results[f"{Path(manifest['target']['name']).name}, {manifest['options']['weights']}"] = measure(arguments)
    arguments.output.mkdir(parents=True, exist_ok=True)
    saved.write_text(json.dumps(results))
    print_tables(results)
    plot(results, arguments.output / "peers.png")


if __name__ == "__main__":
    main()
