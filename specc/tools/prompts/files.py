"""Prompt files: JSON Lines, a JSON array, a table, or plain text with one prompt a line."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specc.runtime.errors import SpeccError
from specc.tools.prompts.entries import PromptEntry, entry_of
from specc.tools.prompts.tables import FENCE, table_rows

MAX_FILE_BYTES = 64 << 20
MAX_PROMPTS = 100_000

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_BINARY_SUFFIXES = {".xls", ".xlsx", ".ods", ".parquet"}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?s:.*)"\s*\]\s*\Z')
_BETWEEN_VALUES = re.compile(rf"(?:[\s,\ufeff]+|{FENCE.pattern})*+")
# UTF-32 first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]


def read_prompts(path: Path) -> list[PromptEntry]:
    text, suffix = _read_text(path), path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        records = table_rows(text, path)
    elif suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        records = _json_values(text, path)
    else:
        records = _lines(text, path)
    entries: list[PromptEntry] = []
    for value, origin in records:
        if len(entries) == MAX_PROMPTS:
            raise SpeccError(f"{path} has more than {MAX_PROMPTS} prompts; split it")
        entries.append(entry_of(value, origin))
    if not entries:
        raise SpeccError(f'{path} has no prompts; write one a line, as text or as {{"prompt": "..."}}')
    return entries


def prompt_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder that hold prompts."""
    if not (path := path.expanduser()).is_dir():
        return [path]
    suffixes = {".txt", *_JSON_SUFFIXES, *_TABLE_SUFFIXES}
    files = [each for each in path.iterdir() if each.suffix.lower() in suffixes and each.name[0] != "."]
    if not files:
        raise SpeccError(f"{path} has no prompt files; give a file, or a folder of .txt, .jsonl or .csv")
    return sorted(files)


def _decode_text(data: bytes, source: str) -> str:
    """Text as editors and shells save it, with every line ending turned into `\\n`."""
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise SpeccError(
            f"{source}, line {line}: not valid {encoding.upper()} text; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise SpeccError(f"{source} is not text; give prompts as UTF-8")
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n").removesuffix("\x1a")


def _encoding_of(data: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(marks):
            return encoding
    # Unmarked UTF-16 gives itself away: most of every other byte is zero.
    for zeros, encoding in [(data[1:256:2], "utf-16-le"), (data[0:256:2], "utf-16-be")]:
        if zeros.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8"


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise SpeccError(f"{path} is a table that is not text; save it as CSV in UTF-8, or as JSON Lines")
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpeccError(f"cannot read the prompts in {path}: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise SpeccError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; split it")
    return _decode_text(data, str(path)).lstrip("\ufeff")


def _lines(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    # Not splitlines(), which also splits at form feeds and Unicode separators inside a prompt.
    for number, line in enumerate(text.split("\n"), 1):
        if (prompt := line.lstrip("\ufeff").strip()) and not FENCE.fullmatch(prompt):
            yield prompt, f"{path}, line {number}"


def _json_values(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Values one after another, so that an object may span lines."""
    decoder = json.JSONDecoder(strict=False)
    start = end = 0
    line = 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise SpeccError(f"{path}, line {line}: not valid JSON ({error.msg}: {place})") from None
        except (ValueError, RecursionError):
            raise SpeccError(
                f"{path}, line {line}: the JSON is nested too deeply or has a huge number"
            ) from None
        if isinstance(value, list):
            yield from ((item, f"{path}, line {line}, item {number}") for number, item in enumerate(value, 1))
        else:
            yield value, f"{path}, line {line}"
