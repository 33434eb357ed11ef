"""A `torch` artifact names ops and their arguments. This respells the calls of format 1 for today's ops."""

from typing import Any

_PAGE_SIZE = 32


def upgrade_calls(plan: dict[str, Any]) -> None:
    """Changes the plan's JSON in place."""
    for steps in plan["entries"].values():
        page_widths = {("input", name): each["width"] for name, each in plan["state"].items()}
        for step in steps:
            _describe_attention(step, page_widths)


def _describe_attention(step: dict[str, Any], page_widths: dict[tuple[str, str], int]) -> None:
    """`page_widths` knows each cache by every name that it has had so far."""
    given = step["arguments"]

    def heads(cache: dict[str, str], count: int) -> dict[str, Any]:
        width = page_widths[next(iter(cache.items()))] // (2 * _PAGE_SIZE * count)
        return {"KvHeads": {"count": count, "key_width": width, "value_width": width}}

    if step["op"] in ("write_cache", "move_entries") and isinstance(given[-1], int):
        page_widths["value", step["results"][0]] = page_widths[next(iter(given[0].items()))]
        given[-1] = {"description": heads(given[0], given[-1])}
    elif step["op"] == "attention" and isinstance(given[4], int):
        count, scale, window, causal, softcap, anchored = given[4:]
        reach = {"Reach": {"window": window, "causal": causal, "anchored": anchored}}
        fields = {"heads": heads(given[1], count), "scale": scale, "reach": reach, "softcap": softcap}
        given[4:] = [{"description": {"Attention": fields}}]
