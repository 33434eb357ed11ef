"""specc, llama.cpp and ik_llama.cpp on the same prompts, in turns. Each run adds a row to the tables."""

import argparse
import json
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import contenders
from contenders import Contender, Run
from report import print_table, ratios, with_range

import specc
from specc.runtime.executors.machine import usable_cores
from specc.tools.prompts import read_prompts

OURS, FASTER = "specc", "the faster peer"


@dataclass(frozen=True)
class Peer:
    """Its flags: for every run, and to try without and with a draft model."""

    flags: str
    lookup: Sequence[str]
    model: Sequence[str]


_LOOKUP = "--spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}".format
_MODEL = "--spec-draft-n-max {} --spec-draft-p-min {}".format
_IK_LOOKUP = "--spec-type ngram-simple:ngram_size_n={0},ngram_size_m={1},n_max={1}".format
_IK_MODEL = "--spec-type draft:n_max={},p_min={}".format
_LOOKUPS, _MODELS = ((2, 3), (3, 7), (5, 11)), ((2, 0), (3, 0), (3, 0.5), (7, 0.7))
PEERS = {
    "llama.cpp": Peer(
        "",
        [
            *(f"--spec-type ngram-simple {_LOOKUP(*each)}" for each in _LOOKUPS),
            *(f"--spec-type {each}" for each in ("ngram-map-k", "ngram-mod")),
        ],
        [
            *(f"--spec-type draft-simple {_MODEL(*each)}" for each in _MODELS),
            f"--spec-type ngram-simple,draft-simple {_LOOKUP(3, 7)} {_MODEL(3, 0.5)}",
        ],
    ),
    "ik_llama.cpp": Peer(
        "-rtr",
        [*(_IK_LOOKUP(*each) for each in _LOOKUPS), "--spec-type suffix:n_max=7"],
        [*(_IK_MODEL(*each) for each in _MODELS), f"{_IK_LOOKUP(3, 7)} {_IK_MODEL(3, 0.5)}"],
    ),
}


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


def served(arguments: argparse.Namespace, peer: str, setting: str = "") -> Any:
    flags = f"{PEERS[peer].flags} {setting}".split()
    flags += ["-md", arguments.draft_gguf] if setting in PEERS[peer].model else []
    return contenders.llama_cpp(vars(arguments)[peer], arguments.gguf, usable_cores(), flags)


def best_setting(arguments: argparse.Namespace, peer: str, prompts: Sequence[list[int]]) -> str:
    with ExitStack() as servers:
        settings = PEERS[peer].model if arguments.draft_gguf else PEERS[peer].lookup
        field = {each: servers.enter_context(served(arguments, peer, each)) for each in settings}
        runs = race(field, prompts[: arguments.sweep], arguments.max_tokens // 2)
    print_table([f"{peer}'s setting", "Tokens/s"], [[name, f"{rate(runs[name]):.1f}"] for name in runs])
    return max(runs, key=lambda name: rate(runs[name]))


def measure(arguments: argparse.Namespace, settings: Mapping[str, str] | None) -> dict[str, Any]:
    """For prefill, plain decoding and the best decoding: each engine's rate, and its rate in each turn."""
    model = specc.load(arguments.artifact, prefix_cache=False)
    every = [model.encode(each.prompt) for each in read_prompts(arguments.prompts)]
    prompts = [each for each in every if len(each) <= arguments.prompt_tokens][: arguments.limit]
    text = list(islice(cycle(chain(*every)), arguments.prefill_tokens))
    peers = [peer for peer in PEERS if vars(arguments)[peer]]
    settings = {x: settings[x] if settings else best_setting(arguments, x, prompts) for x in peers}
    with ExitStack() as servers:
        plain = {OURS: contenders.ours(model, 0)}
        plain |= {peer: servers.enter_context(served(arguments, peer)) for peer in settings}
        prefill = race(plain, [text] * arguments.repeats, 1)
        drafting = {OURS: contenders.ours(model, "auto")}
        drafting |= {peer: servers.enter_context(served(arguments, peer, x)) for peer, x in settings.items()}
        field = plain | {f"{name}, drafting": each for name, each in drafting.items()}
        runs = race(field, prompts, arguments.max_tokens)
    best = {name: runs[f"{name}, drafting"] for name in plain}
    same = [x.token_ids == y.token_ids for x, y in zip(runs[OURS], best[OURS], strict=True)]
    for peer in settings:  # whose best includes its plain decoding, prompt by prompt
        pairs = zip(best[peer], runs[peer], strict=True)
        best[peer] = max(
            [max(x, key=lambda run: run.decoded and rate([run])) for x in pairs], runs[peer], key=rate
        )
    timed = [i for i in range(len(prompts)) if all(each[i].decoded for each in runs.values())]
    prefill_rates = {name: [len(text) / x.first_token_seconds for x in prefill[name]] for name in plain}
    rates = {"Prefill": {name: [statistics.median(each), each] for name, each in prefill_rates.items()}}
    for stage, found in (("Plain", runs), ("Best", best)):
        rates[stage] = {name: [rate(found[name]), [rate([found[name][i]]) for i in timed]] for name in plain}
    return {"settings": settings, "rates": rates, "same": same}


def faster_peer(rates: Mapping[str, Any]) -> Any:
    return max(each for name, each in rates.items() if name != OURS)


def print_tables(results: Mapping[str, Any]) -> None:
    speeds, comparisons = [], []
    for label, result in results.items():
        stages = result["rates"]
        speeds += [[label, name, *(f"{x[name][0]:.1f}" for x in stages.values())] for name in stages["Plain"]]
        pairs = ((each[OURS], faster_peer(each)) for each in stages.values())
        over = (with_range(ours[0] / theirs[0], ratios(ours[1], theirs[1])) for ours, theirs in pairs)
        comparisons.append([label, *over, f"{sum(result['same'])} of {len(result['same'])}"])
    print_table(["Tokens/s", "", *stages], speeds)
    print_table([f"specc over {FASTER}", *stages, "Same ids as plain"], comparisons)


def plot(results: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, bars = Figure(figsize=(10, 3.6), layout="constrained"), dict[str, list[float]]()
    for result in results.values():
        plain, best = result["rates"]["Plain"], result["rates"]["Best"]
        found = {f"{FASTER}, plain": faster_peer(plain), f"{FASTER}, best": faster_peer(best)}
        for name, each in (found | {f"{OURS}, plain": plain[OURS], OURS: best[OURS]}).items():
            bars.setdefault(name, []).append(each[0])
    axes = figure.subplots()
    for i, (name, colour) in enumerate(zip(bars, ("#c8c8c8", "#808080", "#9ecae1", "#08519c"), strict=True)):
        places = [at + (i - 1.5) * 0.22 for at in range(len(results))]
        axes.bar_label(axes.bar(places, bars[name], 0.22, color=colour, label=name), fmt="%.3g", fontsize=8)
    axes.set(ylabel="Tokens/s", xticks=range(len(results)), xticklabels=list(results), ymargin=0.1)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    for name in ("--prompts", "--gguf"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--llama-server", type=Path, dest="llama.cpp", metavar="PATH")
    parser.add_argument("--ik-server", type=Path, dest="ik_llama.cpp", metavar="PATH")
    parser.add_argument("--draft-gguf", type=Path, help="without one, the peers draft by lookup")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a folder for the rows and the chart"
    )
    parser.add_argument("--limit", type=int, help="use only the first prompts")
    parser.add_argument("--sweep", type=int, default=4, help="prompts on which to choose a peer's setting")
    parser.add_argument("--like", metavar="ROW", help="take the peers' settings from that earlier row")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=1024, help="leave out longer prompts")
    parser.add_argument("--prefill-tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3, help="of prefill")
    arguments = parser.parse_args()
    if not any(vars(arguments)[peer] for peer in PEERS):
        parser.error("give --llama-server, --ik-server or both")
    saved = arguments.output / "peers.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    results[arguments.gguf.stem] = measure(
        arguments, results[arguments.like]["settings"] if arguments.like else None
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    saved.write_text(json.dumps(results))
    print_tables(results)
    plot(results, arguments.output / "peers.png")


if __name__ == "__main__":
    main()
