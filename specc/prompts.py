"""Prompt files: JSON Lines, a JSON array, or plain text with one prompt a line."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.prompt_encoder import Prompt

MAX_FILE_BYTES = 64 << 20
MAX_PROMPTS = 100_000
DEFAULT_CATEGORY = "uncategorized"

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet"}
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"(?s:.*)"\s*\]\s*\Z')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# UTF-32 first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
_FORMS = {
    "prompt": "text that is not blank",
    "messages": "a list of objects with a role and content",
    "ids": "a list of whole numbers",
}


@dataclass(frozen=True)
class PromptEntry:
    prompt: Prompt
    category: str
    origin: str  # the file and line, for error messages


def read_prompts(path: Path) -> list[PromptEntry]:
    text = _read_text(path)
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text)
    entries: list[PromptEntry] = []
    for value, origin in _json_values(text, path) if is_json else _lines(text, path):
        if len(entries) == MAX_PROMPTS:
            raise SpeccError(f"{path} has more than {MAX_PROMPTS} prompts; split it")
        entries.append(_entry(value, origin))
    if not entries:
        raise SpeccError(f'{path} has no prompts; write one a line, as text or as {{"prompt": "..."}}')
    return entries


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
    return re.sub(r"\r*\n|\r", "\n", text).removesuffix("\x1a")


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
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise SpeccError(f"{path} is a table; save its prompts as JSON Lines, or as text with one a line")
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
        if prompt := line.lstrip("\ufeff").strip():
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


def _entry(value: Any, origin: str) -> PromptEntry:
    record = {"prompt": value} if isinstance(value, str) else value
    keys = [key for key in _FORMS if record.get(key) is not None] if isinstance(record, dict) else []
    if len(keys) != 1:
        raise SpeccError(f'{origin}: expected an object with exactly one of "prompt", "messages" and "ids"')
    key, category = keys[0], record.get("category")
    if not _has_form(key, record[key]):
        raise SpeccError(f'{origin}: "{key}" must be {_FORMS[key]}')
    if isinstance(category, dict | list):
        raise SpeccError(f'{origin}: "category" must be text')
    name = "" if category is None else str(category).strip()
    return PromptEntry(record[key], name or DEFAULT_CATEGORY, origin)


def _has_form(key: str, value: Any) -> bool:
    if key == "prompt":
        return isinstance(value, str) and bool(value.strip())
    return isinstance(value, list) and {type(item) for item in value} == {int if key == "ids" else dict}
