"""CSV as spreadsheets save it. One row names the columns, and so gives the delimiter away."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specc.runtime.errors import SpeccError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # with one column, a comma is part of the prompt
_PROMPT_COLUMNS = ("prompt", "prompts", "question", "instruction")
_TITLE_LINES = 20
FENCE = re.compile(r"```+[\w-]*")  # of Markdown, around a file that was copied from a page or a chat
_EMPTY = re.compile(r'[\s,;|"]*(sep=.?"?)?', re.IGNORECASE)  # as a spreadsheet saves a row with nothing in it


def table_rows(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter, names = _header(text.split("\n", _TITLE_LINES)[:_TITLE_LINES], path)
    body = text.split("\n", skipped)[-1]
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        origin, is_header = f"{path}, line {skipped + reader.line_num + 1}", reader.line_num == 0
        try:
            cells = next(reader, None)
        except csv.Error:
            raise SpeccError(
                f'{origin}: a quote is not closed, or text follows it; quote the cell and double each " in it'
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise SpeccError(
                f"{origin}: {len(cells)} cells under {len(names)} columns; quote any that hold {delimiter!r}"
            )
        if not is_header and (row := "".join(cells).strip()) and not FENCE.fullmatch(row):
            yield {"prompt": ""} | dict(zip(names, map(str.strip, cells), strict=False)), origin


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the names. Under a title it must say "prompt": others could be data."""
    filled = [
        number for number, line in enumerate(lines) if not (_EMPTY.fullmatch(line) or FENCE.match(line))
    ] or [0]
    for number in filled:
        known = _PROMPT_COLUMNS if number == filled[0] else _PROMPT_COLUMNS[:1]
        for delimiter in [each for each in _DELIMITERS if each in lines[number]] or [_NO_DELIMITER]:
            cells = next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if column := next((each for each in known if each in names), None):
                if names.count(column) > 1:
                    raise SpeccError(
                        f'{path}, line {number + 1}: two columns are named "{column}"; rename one'
                    )
                return number, delimiter, ["prompt" if name == column else name for name in names]
    raise SpeccError(
        f'{path}, line {filled[0] + 1}: no column is named "prompt" in {lines[filled[0]][:60]!r}; '
        "rename the one that holds the prompts, or add a header if this row is data"
    )
