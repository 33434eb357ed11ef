"""Plain against speculative decoding, on one artifact and in one run."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.runtime.result import Result
from specc.runtime.version import __version__
from specc.tools.prompts import PromptEntry

FORMAT_VERSION = 1
DEFAULT_MAX_TOKENS = 128
_WARM_UP_TOKENS = 16
_SHORTEST_GROUP = 512


@dataclass(frozen=True)
class _Pair:
    category: str
    plain: Result
    speculative: Result


def bench(
    model: Model,
    prompts: Sequence[PromptEntry],
    *,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    draft_tokens: int | str = "auto",
    seed: int = 0,
    progress: Callable[[str, float], None] = lambda label, fraction: None,
    **options: Any,
) -> dict[str, Any]:
    """Run each prompt both ways, and return the object that `specc bench --json` prints.

    A machine's speed drifts, so a prompt's two runs are adjacent and take turns to go first.
    `options` are those of `Model.generate`.
    """
    options |= {"max_tokens": max_tokens, "seed": seed, "draft_tokens": draft_tokens}
    plain = options | {"draft_tokens": 0}
    model.encode([0], **options)  # so that a bad option is not blamed on the first prompt
    encoded = [encode_entry(model, entry, options) for entry in prompts]

    progress("Warming up", 0.0)
    for mode in (plain, options):
        model.generate(encoded[0], **mode | {"max_tokens": min(max_tokens, _WARM_UP_TOKENS)})

    pairs = []
    for index, (entry, ids) in enumerate(zip(prompts, encoded, strict=True)):
        progress(f"Prompt {index + 1} of {len(prompts)}", index / len(prompts))
        turns = [("plain", plain), ("speculative", options)][:: -1 if index % 2 else 1]
        pairs.append(_Pair(entry.category, **{name: model.generate(ids, **mode) for name, mode in turns}))

    manifest = model.artifact.metadata
    categories = dict.fromkeys(pair.category for pair in pairs)
    return {
        "format_version": FORMAT_VERSION,
        "specc_version": __version__,
        "target": manifest.target.name,
        "drafter": manifest.drafter.name,
        "compile_options": asdict(manifest.options),
        "options": options,
        **_summary(pairs),
        "categories": {name: _summary([p for p in pairs if p.category == name]) for name in categories},
        "lengths": {name: _summary(group) for name, group in _by_length(pairs).items()},
        "runs": [_run_record(pair) for pair in pairs],
    }


def encode_entry(model: Model, entry: PromptEntry, options: dict[str, Any]) -> list[int]:
    try:
        return model.encode(entry.prompt, **options)
    except SpeccError as error:
        raise SpeccError(f"{entry.origin}: {error}") from error


def _by_length(pairs: Sequence[_Pair]) -> dict[str, list[_Pair]]:
    """Acceptance can fall on prompts longer than the drafter was trained on."""
    groups: dict[str, list[_Pair]] = {}
    for pair in sorted(pairs, key=lambda each: each.plain.stats.prompt_tokens):
        limit = max(_SHORTEST_GROUP, 1 << (pair.plain.stats.prompt_tokens - 1).bit_length())
        groups.setdefault(f"up to {limit} tokens", []).append(pair)
    return groups


def _summary(pairs: Sequence[_Pair]) -> dict[str, Any]:
    ratios = sorted(ratio for pair in pairs if (ratio := _measures([pair])["speedup"]) is not None)
    spread = {"min": ratios[0], "median": statistics.median(ratios), "max": ratios[-1]} if ratios else None
    return {"prompts": len(pairs), **_measures(pairs), "speedup_spread": spread}


def _run_record(pair: _Pair) -> dict[str, Any]:
    return {"category": pair.category, "prompt_tokens": pair.plain.stats.prompt_tokens, **_measures([pair])}


def _measures(pairs: Sequence[_Pair]) -> dict[str, Any]:
    """Rates are total tokens over total time, and None where nothing was decoded after prefill."""
    plain, speculative = [pair.plain for pair in pairs], [pair.speculative for pair in pairs]
    plain_rate, rate = _rate(plain), _rate(speculative)
    rounds = sum(len(result.stats.rounds) for result in speculative)
    return {
        "tokens": sum(len(result.token_ids) for result in speculative),
        "plain_tokens_per_second": plain_rate,
        "tokens_per_second": rate,
        "speedup": rate / plain_rate if rate and plain_rate else None,
        "tokens_per_round": _decoded(speculative) / rounds if rounds else 1.0,
        "plain_time_to_first_token": statistics.fmean(result.stats.time_to_first_token for result in plain),
        "time_to_first_token": statistics.fmean(result.stats.time_to_first_token for result in speculative),
        "identical": all(pair.plain.token_ids == pair.speculative.token_ids for pair in pairs),
    }


def _decoded(results: Sequence[Result]) -> int:
    return sum(len(result.token_ids) - 1 for result in results)


def _rate(results: Sequence[Result]) -> float | None:
    seconds = sum(result.stats.decode_seconds for result in results)
    return _decoded(results) / seconds if seconds else None
