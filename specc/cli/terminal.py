"""Output. Text from models and files is never read as markup and cannot control the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

# One character at a time, so that a sequence split between two pieces is disarmed too.
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""


def harmless(text: str) -> str:
    return text.translate(_CONTROLS)


def write(text: str) -> None:
    """To standard output, at once. A pipe or a file gets the text unchanged."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_json(value: Any) -> None:
    write(json.dumps(value) + "\n")


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def write_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column of names, then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    _write_rows(table, rows)


def write_fields(fields: Iterable[tuple[str, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    _write_rows(table, fields)


def _write_rows(table: Table, rows: Iterable[Sequence[str]]) -> None:
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


@contextmanager
def progress_bar(
    label: str, *, animate: bool = True, shown: bool = True
) -> Iterator[Callable[[str, float], None]]:
    """Yields `report(label, fraction)`. The bar shows only on a terminal, and leaves no trace.

    Animation takes a thread, which would disturb a benchmark.
    """
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=animate,
        refresh_per_second=2,
        disable=not (shown and sys.stderr.isatty()),
    ) as bar:
        task = bar.add_task(label, total=1.0)
        yield lambda label, fraction: bar.update(
            task, description=harmless(label), completed=fraction, refresh=True
        )
