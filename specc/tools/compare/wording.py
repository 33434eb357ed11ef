"""A report's figures in words and table cells, the same in the terminal and on the page."""

from typing import Any

SPEED = ("Variant", "Tokens/s", "Speed-up", "Against the fastest", "Tokens a round", "Accepted by position")
COST = (
    "Variant",
    "Verify, ms",
    "Draft, ms",
    "Host",
    "Calls",
    "Launches",
    "MB read",
    "Of roofline",
    "Peak MB",
)


def speed_cells(row: dict[str, Any]) -> list[str]:
    return [
        row["name"],
        _interval(row["tokens_per_second"], ".1f"),
        _interval(row["speedup"], ".2f") if row["speedup"]["low"] < row["speedup"]["high"] else "",
        row["verdict"],
        f"{row['tokens_per_round']:.2f}",
        " ".join(f"{each:.0%}" for each in row["acceptance"]),
    ]


def cost_cells(row: dict[str, Any]) -> list[str]:
    seconds = row["round_seconds"]
    return [
        row["name"],
        *(f"{seconds[part] * 1e3:.2f}" for part in ("verify", "draft")),
        f"{seconds['host'] / sum(seconds.values()):.1%}",
        f"{row['calls_per_round']:.2f}",
        f"{row['launches_per_round']:.0f}",
        f"{row['weight_bytes_per_round'] / 1e6:.1f}",
        f"{row['roofline_share']:.0%}" if row["roofline_share"] else "",
        f"{row['peak_memory_bytes'] / 1e6:.0f}",
    ]


def divergence(row: dict[str, Any]) -> str:
    if (found := row["divergence"]) is None:
        return ""
    return (
        f"First differs from {found['from']} at token {found['token']} of answer {found['prompt']}: "
        f"id {found['ids'][1]} for {found['ids'][0]}, "
        f"whose logits are {abs(found['logit_gap']):.3g} apart there."
    )


def findings(case: dict[str, Any]) -> list[str]:
    rows = case["variants"]
    unequal = [
        f"{row['name']}: the output DIFFERS from its own plain decoding."
        for row in rows
        if not row["equals_plain"]
    ]
    lines = unequal or ["Every variant gives the tokens of its own plain decoding."]
    lines += [f"{row['name']}: {divergence(row)}" for row in rows if row["divergence"]]
    return lines + [f"The roofline is {(case['bandwidth'] or 0) / 1e9:.1f} GB/s."] * bool(case["bandwidth"])


def conclusion(report: dict[str, Any]) -> str:
    winner = report["winner"]
    verdicts = zip(*([row["verdict"] for row in case["variants"]] for case in report["cases"]), strict=True)
    tied = [
        variant["name"]
        for variant, own in zip(report["variants"], verdicts, strict=True)
        if variant["name"] != winner["name"] and not any(each.endswith("slower") for each in own)
    ]
    ties = f", with no measurable difference from: {'; '.join(tied)}" if tied else ""
    return (
        f"The fastest is {winner['name']}{ties}. "
        f"Compile it so, and run it with --draft-tokens {winner['draft_tokens']}:"
    )


def _interval(figure: dict[str, float], form: str) -> str:
    return f"{figure['value']:{form}} ({figure['low']:{form}} to {figure['high']:{form}})"
