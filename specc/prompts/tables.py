"""CSV as spreadsheets save it. The first row names the columns, and so gives the delimiter away."""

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
_PREAMBLE = re.compile(r'(\s*\n)?("?sep=.?"?\n(\s*\n)?)?', re.IGNORECASE)


def table_rows(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    preamble = _PREAMBLE.match(text)
    assert preamble
    if not (body := text[preamble.end() :]).strip():
        return
    skipped = preamble[0].count("\n")
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))
    delimiter, names = _header(body.partition("\n")[0], f"{path}, line {skipped + 1}")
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
        if not is_header and any(cell.strip() for cell in cells):
            yield {"prompt": ""} | dict(zip(names, map(str.strip, cells), strict=False)), origin


def _header(line: str, origin: str) -> tuple[str, list[str]]:
    for delimiter in [each for each in _DELIMITERS if each in line] or [_NO_DELIMITER]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip().lower() for cell in cells]
        if column := next((each for each in _PROMPT_COLUMNS if each in names), None):
            if names.count(column) > 1:
                raise SpeccError(f'{origin}: two columns are named "{column}"; rename one')
            return delimiter, ["prompt" if name == column else name for name in names]
    raise SpeccError(f'{origin}: no column is named "prompt"; add a first row that names the columns')
