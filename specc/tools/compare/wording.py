"""A report's figures in words and table cells, the same in the terminal and on the page."""

from typing import Any

SPEED = (
    "Variant",
    "Tokens/s",
    "Speed-up",
    "Against the fastest",
    "First token, ms",
    "Tokens a round",
    "Accepted by position",
)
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
        row["verdict"] if row["is_settled"] else "too noisy to tell",
        f"{row['time_to_first_token']['value'] * 1e3:.1f}",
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


def kl_divergence(found: dict[str, Any]) -> str:
    return (
        f"The KL divergence from {found['from']} is {found['nats']:.2g} nats a token, and the likeliest "
        f"token is the same at {found['same_top_token']:.1%} of {found['tokens']} places."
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
    plain = [row for row in rows if not row["acceptance"] and row["kl_divergence"]]
    lines += [f"{row['name']}: {kl_divergence(row['kl_divergence'])}" for row in plain]
    return lines + [f"The roofline is {(case['bandwidth'] or 0) / 1e9:.1f} GB/s."] * bool(case["bandwidth"])


def instruction(report: dict[str, Any]) -> str:
    winner = report["winner"]
    return f"Compile {winner['name']} so, and run it with --draft-tokens {winner['draft_tokens']}:"


def _interval(figure: dict[str, float], form: str) -> str:
    return f"{figure['value']:{form}} ({figure['low']:{form}} to {figure['high']:{form}})"
