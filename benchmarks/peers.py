"""specc, llama.cpp and Hugging Face on the same prompts, taking turns. See docs/benchmarks.md."""

import argparse
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import contenders
from contenders import Contender, Run
from report import print_table, ratios, spread
from rich.console import Console
from rich.progress import track

import specc
from specc.prompts import read_prompts
from specc.runtime.machine import usable_cores

# llama.cpp's most drafts, and the least probability at which it goes on drafting.
SWEEP = ((2, 0.0), (3, 0.0), (5, 0.0), (7, 0.0), (4, 0.4), (7, 0.4), (7, 0.6))
SWEEP_PROMPTS, SWEEP_TOKENS = 4, 40
PREFILL_TOKENS, PREFILL_REPEATS = 512, 3


def race(field: Mapping[str, Contender], prompts: Sequence[list[int]], count: int) -> dict[str, list[Run]]:
    """Each prompt is run by all before the next, and a different one starts each time."""
    names = list(field)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for contender in field.values():
        contender(prompts[0][:16], 4)
    for i in track(range(len(prompts)), "Racing", auto_refresh=False, console=Console(stderr=True)):
        for name in names[i % len(names) :] + names[: i % len(names)]:
            runs[name].append(field[name](prompts[i], count))
    return runs


def rate(runs: Sequence[Run]) -> float:
    return sum(run.decoded for run in runs) / sum(run.decode_seconds for run in runs)


def speculation_flags(drafter: Path, most: int, least: float) -> list[object]:
    return [
        "-md",
        drafter,
        "--spec-type",
        "draft-simple",
        "--spec-draft-n-max",
        most,
        "--spec-draft-p-min",
        least,
    ]


def best_llama_setting(arguments: argparse.Namespace, prompts: Sequence[list[int]]) -> tuple[int, float]:
    with ExitStack() as servers:
        field = {
            str(setting): servers.enter_context(
                contenders.llama_cpp(
                    arguments.llama_server,
                    arguments.gguf,
                    usable_cores(),
                    speculation_flags(arguments.draft_gguf, *setting),
                )
            )
            for setting in SWEEP
        }
        runs = race(field, prompts[:SWEEP_PROMPTS], SWEEP_TOKENS)
    print_table(
        ["llama.cpp's drafts and threshold", "Tokens/s"], [[name, f"{rate(runs[name]):.1f}"] for name in runs]
    )
    return max(SWEEP, key=lambda setting: rate(runs[str(setting)]))


def report_decoding(runs: Mapping[str, list[Run]], categories: Sequence[str]) -> None:
    timed = [i for i in range(len(categories)) if all(each[i].decoded for each in runs.values())]
    rates = {name: [rate([each[i]]) for i in timed] for name, each in runs.items()}
    rows = []
    for name, each in runs.items():
        plain = runs[f"{name.split(',')[0]}, plain"]
        same = sum(run.token_ids == other.token_ids for run, other in zip(each, plain, strict=True))
        against = [
            spread(ratios(rates[name], rates["specc, plain"])),
            spread(ratios(rates["specc, speculative"], rates[name])),
        ]
        rows.append([name, f"{rate(each):.1f}", *against, f"{same} of {len(each)}"])
    print_table(
        ["", "Tokens/s", "Over specc plain", "specc speculative over it", "Same ids as its plain"], rows
    )
    by_category = [
        [
            category,
            *(f"{rate([each[i] for i in timed if categories[i] == category]):.1f}" for each in runs.values()),
        ]
        for category in dict.fromkeys(categories[i] for i in timed)
    ]
    print_table(["Tokens/s", *runs], by_category)


def report_prefill(field: Mapping[str, Contender], prompts: Sequence[list[int]]) -> None:
    text = ([token for prompt in prompts for token in prompt] * PREFILL_TOKENS)[:PREFILL_TOKENS]
    runs = race({name: each for name, each in field.items() if "plain" in name}, [text] * PREFILL_REPEATS, 1)
    rates = {name: [len(text) / run.first_token_seconds for run in each] for name, each in runs.items()}
    rows = [
        [name, spread(each, 0), spread(ratios(rates["specc, plain"], each))] for name, each in rates.items()
    ]
    print_table([f"Prefill of {len(text)}", "Tokens/s", "specc over it"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "artifact", type=Path, help="compiled from Hub ids, with a small model as its drafter"
    )
    for name in ("--prompts", "--llama-server", "--gguf", "--draft-gguf"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--limit", type=int, help="use only the first prompts")
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    from transformers import AutoModelForCausalLM

    model, entries = specc.load(arguments.artifact), read_prompts(arguments.prompts)[: arguments.limit]
    prompts = [model.encode(entry.prompt) for entry in entries]
    flags = speculation_flags(arguments.draft_gguf, *best_llama_setting(arguments, prompts))
    names = (model.artifact.manifest[role]["name"] for role in ("target", "drafter"))
    target, assistant = (AutoModelForCausalLM.from_pretrained(name, dtype="auto") for name in names)
    server = (arguments.llama_server, arguments.gguf, usable_cores())
    with contenders.llama_cpp(*server) as plain, contenders.llama_cpp(*server, flags) as speculative:
        field = {
            "specc, plain": contenders.ours(model, 0),
            "specc, speculative": contenders.ours(model, "auto"),
            "llama.cpp, plain": plain,
            "llama.cpp, speculative": speculative,
            "Hugging Face, plain": contenders.hugging_face(target),
            "Hugging Face, assisted": contenders.hugging_face(target, assistant_model=assistant),
        }
        report_prefill(field, prompts)
        report_decoding(race(field, prompts, arguments.max_tokens), [entry.category for entry in entries])


if __name__ == "__main__":
    main()
