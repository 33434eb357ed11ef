"""`specc cache`."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from specc import cache as store
from specc.cli.arguments import AsJson
from specc.cli.inspect import size_text
from specc.cli.terminal import note, write, write_json, write_table
from specc.runtime.errors import SpeccError

FORMAT_VERSION = 1


def cache(
    action: Annotated[Literal["list", "clear"], typer.Argument(metavar="[list|clear]")] = "list",
    kind: Annotated[
        str | None, typer.Option(metavar="|".join(store.KINDS), help="Only entries of this kind.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List or clear the cached artifacts, captures and kernels. SPECC_CACHE_GB limits their size."""
    if kind not in (None, *store.KINDS):
        raise SpeccError(f"--kind must be {' or '.join(store.KINDS)}, not {kind!r}")
    kinds, limit = [kind] if kind else store.KINDS, store.size_limit()
    entries = store.clear(kinds) if action == "clear" else store.entries(kinds)
    total = sum(each.bytes for each in entries)
    if as_json:
        listed = [vars(each) | {"path": str(each.path)} for each in entries]
        write_json(
            {"format_version": FORMAT_VERSION, "folder": str(store.root()), "limit": limit, "entries": listed}
        )
    elif action == "clear":
        note(f"Removed {size_text(total)} from {store.root()}.")
    else:
        if entries:
            write_table(("Cached", "Size", "Last used"), _rows(entries))
        write(f"{size_text(total)} in {store.root()}, which is limited to {limit / 1e9:g} GB.\n")


def _rows(entries: Sequence[store.CacheEntry]) -> list[tuple[str, str, str]]:
    """One for each artifact, and one for each other kind."""
    groups = [(each.label, [each]) for each in entries if each.kind == "artifacts"]
    for kind in store.KINDS:
        if kind != "artifacts" and (found := [each for each in entries if each.kind == kind]):
            groups.append((f"{kind} ({len(found)})", found))
    return [
        (
            label,
            size_text(sum(each.bytes for each in group)),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(group[0].last_used)),
        )
        for label, group in groups
    ]
