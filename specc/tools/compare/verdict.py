"""What to deploy and why, from a report's figures."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from specc.tools.compare.intervals import is_settled, ratio
from specc.tools.compare.wording import kl_divergence

Rows = Sequence[dict[str, Any]]  # one variant's, in each case


def verdict(report: dict[str, Any]) -> dict[str, Any]:
    """`rivals` are the variants that are too noisy to tell from the winner, and `ties` are as fast."""
    cases, described = report["cases"], {each["name"]: each for each in report["variants"]}
    rows = {name: [case["variants"][i] for case in cases] for i, name in enumerate(described)}
    name = report["winner"]["name"]
    behind = {other: _over(rows[other], rows[name]) for other in rows if other != name}
    rivals = [other for other, each in behind.items() if not is_settled(each)]
    ties = [other for other, each in behind.items() if other not in rivals and each["high"] >= 1]
    if rivals:
        text = f"It is too noisy to tell {name} from: {'; '.join(rivals)}. It leads so far."
    else:
        text = f"Deploy {name}."
    reasons = _against_plain(rows[name], rows[described[name]["plain"] or name], cases)
    if ties:
        reasons.append(f"There is no measurable difference from: {'; '.join(ties)}.")
    if not rivals and (slower := [other for other in behind if other not in ties]):
        reasons.append(f"The next is {_slower(slower, behind)}.")
    if measured := [row["kl_divergence"] for row in rows[name] if row["kl_divergence"]]:
        worst = max(measured, key=lambda each: each["nats"])
        exact = [other for other in behind if not rows[other][0]["kl_divergence"]]
        reasons.append(f"Its precision has a cost. {kl_divergence(worst)}")
        reasons.append(f"The fastest without that cost is {_slower(exact, behind)}.")
    if rivals:
        reasons.append("For a firm answer, raise --budget, or measure on a quieter machine.")
    return {"text": text, "reasons": reasons, "is_settled": not rivals, "rivals": rivals, "ties": ties}


def _over(rows: Rows, others: Rows) -> dict[str, float]:
    """The ratio of speeds, as a geometric mean over the cases."""
    ours, theirs = (
        [*map(statistics.geometric_mean, zip(*(row["repeats"] for row in side), strict=True))]
        for side in (rows, others)
    )
    return ratio(ours, theirs)


def _slower(names: Sequence[str], behind: dict[str, dict[str, float]]) -> str:
    best = max(names, key=lambda each: behind[each]["value"])
    return f"{best}, about {1 - behind[best]['value']:.1%} slower"


def _against_plain(rows: Rows, plain: Rows, cases: Sequence[dict[str, Any]]) -> list[str]:
    def mean(figure: Callable[[dict[str, Any]], float], side: Rows = rows) -> float:
        return statistics.geometric_mean(map(figure, side))

    rate = mean(lambda row: row["tokens_per_second"]["value"])
    wait, plain_wait = (1e3 * mean(lambda row: row["time_to_first_token"]["value"], x) for x in (rows, plain))
    if rows is plain:
        return [
            f"Speculation was no faster here. It gives {rate:.1f} tokens/s, the first after {wait:.1f} ms."
        ]
    gain, tokens = _over(rows, plain), mean(lambda row: row["tokens_per_round"])
    cost, plain_cost = (mean(lambda row: sum(row["round_seconds"].values()), x) for x in (rows, plain))
    reasons = [
        f"It gives {rate:.1f} tokens/s, {gain['value']:.2f} times plain decoding "
        f"({gain['low']:.2f} to {gain['high']:.2f}): "
        f"a round commits {tokens:.2f} tokens in {cost / plain_cost:.2f} times the time.",
        f"Its first token takes {wait:.1f} ms, and plain decoding's {plain_wait:.1f} ms.",
    ]
    losing = [case["name"] for case, row in zip(cases, rows, strict=True) if row["speedup"]["high"] < 1]
    return reasons + [f"Plain decoding is faster in: {'; '.join(losing)}."] * bool(losing)
