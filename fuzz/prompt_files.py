"""A prompt file gives well-formed prompts or a refusal, and the same ones however it is saved."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from fuzz.cases import UNDAMAGED, Case, choice, damaged, unless_refused
from specc.tools.prompts import read_prompts

WORDS = (
    *("prompt", "Prompts", "question", "instruction", "category", "answer", "messages", "ids", "assistant"),
    *("gpt", "sep=;\n", "```", "```json\n", '""', ";", "|", "\r\n", "\x1a", "\x1f", "NaN", '{"prompt": "a"}'),
)
_SUFFIXES = (".txt", ".jsonl", ".csv", ".tsv", ".xlsx")
_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32", "utf-8", "utf-16-le", "utf-16-be")
_MARKED = _ENCODINGS[:3]


def seeds(scratch: Path) -> list[Case]:
    records = [
        {"prompt": 'Say "é",\nplease', "category": "chat", "response": "é"},
        {"ids": [1, 2], "answer": [3]},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
        "Why?",
    ]
    texts = [
        (0, "Why?\n\nHow, then?\n"),
        (0, json.dumps(records[:2], indent=1)),
        (1, "\n".join(map(json.dumps, records))),
        (2, "My prompts\n" + _table([["id", "prompt", "category"], [1, "a,\nb", "c"]], ",")),
        (3, _table([["Question"], ['"Why"?']], "\t")),
    ]
    return [
        {"suffix": suffix, "encoding": i, "newline": i, "text": text, "records": records, **UNDAMAGED}
        for i, (suffix, text) in enumerate(texts)
    ]


def check(case: Case, scratch: Path) -> bool:
    def read(data: bytes, suffix: str) -> list[tuple[Any, ...]] | None:
        (path := scratch / f"prompts{suffix}").write_bytes(data)
        entries = unless_refused(read_prompts, path)
        path.unlink()
        assert entries != []
        for each in entries or ():
            assert each.prompt and isinstance(each.prompt, str | list)
        return entries and [(each.prompt, each.category, each.answer) for each in entries]

    text, suffix = case["text"].encode(errors="replace").decode(), choice(_SUFFIXES, case["suffix"])
    encoding, newline = choice(_ENCODINGS, case["encoding"]), choice(("\n", "\r\n", "\r"), case["newline"])
    saved = read(damaged(text.replace("\n", newline).encode(encoding), case), suffix)
    if encoding in _MARKED and not (case["patch"] or {"\r", "\0"} & set(text)):
        assert repr(saved) == repr(read(text.encode(), suffix))  # repr, since NaN is not NaN

    records = [each for each in case["records"] if not isinstance(each, list)]
    lines = read("\n".join(map(json.dumps, records)).encode(), ".jsonl")
    assert repr(lines) == repr(read(json.dumps(records, indent=1).encode(), ".json"))

    cells = [prompt.strip() for prompt, *_ in lines or () if isinstance(prompt, str)]
    if cells and all(each.replace("\n", "").isprintable() for each in cells):
        table = _table([["id", "prompt"], *enumerate(cells)], choice(",;\t|", case["newline"]))
        assert [prompt for prompt, *_ in read(table.encode(), ".csv") or ()] == cells
    return bool(saved and lines)


def _table(rows: list[Any], delimiter: str) -> str:
    csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return file.getvalue()
