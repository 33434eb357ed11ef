"""A trial's records, as the figures of a report."""

import statistics
from collections.abc import Sequence
from functools import cache
from typing import Any

from specc.runtime.result import Result, Round
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.tokenizer import Tokenizer
from specc.tools.compare.intervals import interval, is_settled, ratio
from specc.tools.compare.meter import Lap
from specc.tools.compare.precisions import kl_divergences
from specc.tools.compare.trials import Trial
from specc.tools.compare.variants import Variant
from specc.tools.inspection.calls import schedules


def case_figures(trial: Trial, tokenizer: Tokenizer | None) -> dict[str, Any]:
    rates = {variant: record.rates for variant, record in trial.records.items()}
    fastest = max(rates, key=lambda each: statistics.geometric_mean(rates[each]))
    bandwidth = statistics.median(trial.bandwidths) if trial.bandwidths else None
    rows, rounding = [], kl_divergences(trial)
    for variant, record in trial.records.items():
        behind = ratio(rates[variant], rates[fastest])
        rows.append(
            {
                "name": variant.name,
                "tokens_per_second": interval(rates[variant]),
                "speedup": ratio(rates[variant], rates[variant.plain or variant]),
                "over_fastest": behind,
                "verdict": _verdict(variant is fastest, behind),
                "is_settled": is_settled(behind),
                "time_to_first_token": interval([*map(statistics.fmean, record.waits)]),
                "kl_divergence": rounding.get(variant.plain or variant),
                **_acceptance(record.results),
                **_costs(variant, [lap for laps in record.repeats for lap in laps], bandwidth),
                "peak_memory_bytes": _memory(variant, record.most_state_bytes),
                "equals_plain": record.equals_plain,
                "divergence": _divergence(trial, variant),
                "sample": _sample(record.results[0], tokenizer),
                "repeats": rates[variant],
            }
        )
    prompt = trial.prompts[0]
    return vars(trial.case) | {
        "name": trial.case.name,
        "prompts": len(trial.prompts),
        "sample_prompt": "".join(_pieces(prompt, tokenizer)),
        "bandwidth": bandwidth,
        "fastest": fastest.name,
        "variants": rows,
    }


def _verdict(is_fastest: bool, behind: dict[str, float]) -> str:
    if is_fastest:
        return "fastest"
    return "no measurable difference" if behind["high"] >= 1 else f"{1 - behind['value']:.1%} slower"


def _acceptance(results: Sequence[Result]) -> dict[str, Any]:
    """At each place, the share of the rounds that verified a draft there in which it was committed."""
    rounds = [(each.accepted, _depth(each)) for result in results for each in result.stats.rounds]
    places = range(max(depth for _, depth in rounds))
    return {
        "tokens_per_round": sum(len(each.token_ids) - 1 for each in results) / len(rounds),
        "acceptance": [
            statistics.fmean(accepted > k for accepted, depth in rounds if depth > k) for k in places
        ],
    }


def _parents(each: Round) -> Sequence[int]:
    return each.get("parents") or range(-1, len(each.drafted) - 1)


def _depth(each: Round) -> int:
    depths = {-1: 0}
    for draft, parent in enumerate(_parents(each)):
        depths[draft] = depths[parent] + 1
    return max(depths.values())


def _costs(variant: Variant, laps: Sequence[Lap], bandwidth: float | None) -> dict[str, Any]:
    """Means over rounds."""
    kinds, loops = schedules(variant.program.model.artifact), variant.program.options.fusion == "looped"
    kind = ("loop" if loops else "round") if variant.draft_tokens else "plain"

    @cache
    def traffic(drafted: int, has_tree: bool) -> tuple[int, int]:
        ran = [call for calls in kinds[kind].values() for call in calls if call.runs_with(drafted, has_tree)]
        return len(ran), sum(call.weight_bytes for call in ran)

    rounds = [
        traffic(max(x.steps for x in each), lap.has_tree)
        for lap in laps
        for each in zip(*lap.outcomes, strict=True)
    ]
    launches, read = (statistics.fmean(each) for each in zip(*rounds, strict=True))
    whole, native, drafting = (
        sum(getattr(lap, name) for lap in laps) / len(rounds) for name in ("seconds", "native", "drafting")
    )
    return {
        "round_seconds": {"verify": native - drafting, "draft": drafting, "host": whole - native},
        "calls_per_round": len(laps) * len(kinds[kind]) / len(rounds),
        "launches_per_round": launches,
        "weight_bytes_per_round": read,
        "roofline_share": bandwidth and read / bandwidth / whole,
    }


def _memory(variant: Variant, state_bytes: int) -> int:
    memory = variant.program.model.artifact.metadata.memory
    return memory.weights + memory.workspace + state_bytes


def _divergence(trial: Trial, variant: Variant) -> dict[str, Any] | None:
    """From the first variant's answers, with that one's gap between the two logits."""
    first = trial.variants[0]
    answers = ([each.token_ids for each in trial.records[side].results] for side in (first, variant))
    for number, (prompt, theirs, ours) in enumerate(zip(trial.prompts, *answers, strict=True), 1):
        for place, (expected, found) in enumerate(zip(theirs, ours, strict=False)):
            if expected != found:
                # With log-probabilities, since the logits of a plainly greedy row are not stored.
                trial.generate(
                    first.program, [prompt + theirs[:place]], max_tokens=1, draft_tokens=0, logprobs=True
                )
                logits = first.program.meter.memory.live("logits")[-1]
                where = {"from": first.name, "prompt": number, "token": place + 1}
                return where | {
                    "ids": [expected, found],
                    "logit_gap": float(logits[expected] - logits[found]),
                }
    return None


def _sample(result: Result, tokenizer: Tokenizer | None) -> list[dict[str, str]]:
    """Each token is an accepted draft, the target's correction of one, or else the target's own."""
    kinds = ["own"]
    for each in result.stats.rounds:
        had_more = each.accepted - 1 in _parents(each)  # the accepted path is listed first
        kinds += ["accepted"] * each.accepted + ["corrected" if had_more else "own"]
    return [
        {"text": text, "kind": kind}
        for text, kind in zip(_pieces(result.token_ids, tokenizer), kinds, strict=False)
    ]


def _pieces(ids: Sequence[int], tokenizer: Tokenizer | None) -> list[str]:
    if tokenizer is None:
        return [f"{each} " for each in ids]
    detokenizer = Detokenizer(tokenizer)
    *pieces, last = map(detokenizer.push, ids)
    return [*pieces, last + detokenizer.flush()]
