"""A `torch` artifact names ops and their arguments. This respells the calls of format 1 for today's ops."""

from typing import Any

_PAGE_SIZE, _UNLIMITED = 32, 1 << 30


def upgrade_calls(plan: dict[str, Any]) -> None:
    """Changes the plan's JSON in place."""
    for steps in plan["entries"].values():
        page_widths = {("input", name): each["width"] for name, each in plan["state"].items()}
        for step in steps:
            _describe_attention(step, page_widths)
            _merge_twins(step)


def _describe_attention(step: dict[str, Any], page_widths: dict[tuple[str, str], int]) -> None:
    """`page_widths` knows each cache by every name that it has had so far."""
    given = step["arguments"]

    def heads(cache: dict[str, str], count: int) -> dict[str, Any]:
        width = page_widths[next(iter(cache.items()))] // (2 * _PAGE_SIZE * count)
        return {"KvHeads": {"count": count, "key_width": width, "value_width": width}}

    if step["op"] in ("write_cache", "move_entries"):
        page_widths["value", step["results"][0]] = page_widths[next(iter(given[0].items()))]
        given[-1] = {"description": heads(given[0], given[-1])}
    elif step["op"] == "attention":
        count, scale, window, causal, softcap, anchored = given[4:]
        reach = {"Reach": {"window": window, "causal": causal, "anchored": anchored}}
        fields = {"heads": heads(given[1], count), "scale": scale, "reach": reach, "softcap": softcap}
        given[4:] = [{"description": {"Attention": fields}}]


def _merge_twins(step: dict[str, Any]) -> None:
    def chain_rows(results: list[str], capacity: int = _UNLIMITED, **span: object) -> None:
        # The history is updated in place, so the input of that name is its newest version.
        tables = [outcome, *({"input": name} for name in ("rows", "history", "page_table"))]
        step.update(
            op="chain_rows", arguments=[*tables, {"description": {"Span": span}}, capacity], results=results
        )

    match step["op"], step["arguments"]:
        case "take_and_concat", given:
            step.update(op="gather_rows", arguments=[*given, None])
        case "accepted_rows", [outcome, _]:
            chain_rows(step["results"], start="accepted")
        case "unread_rows", [outcome, capacity]:
            chain_rows([*step["results"], "unused"], capacity, start="unread", extra=1)
        case "block_rows", [outcome, _, _, most, spare, filler]:
            chain_rows(["unused", *step["results"]], start="anchor", extra=spare, drafts=most, filler=filler)
        case "extended_rows", [_, outcome, most]:
            chain_rows(["unused", *step["results"], "unused"], start="accepted", extra=-1, drafts=most)
