"""A comparison's files. In each, text from prompts, models and names stays text."""

import csv
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2

from specc.runtime.errors import SpeccError
from specc.tools.compare import wording

FORMAT, FORMAT_VERSION = "specc-comparison", 1
SCRATCH = ".specc-programs-"
_JSON, _CSV, _HTML = FILES = ("report.json", "report.csv", "report.html")
_FORMULA_STARTS = ("=", "+", "-", "@")


def claim(folder: Path) -> None:
    """An earlier report may be replaced, but no other file of those names."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        taken = [name for name in FILES if (folder / name).exists()]
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        taken = [] if json.loads((folder / _JSON).read_bytes()).get("format") == FORMAT else taken
    if taken:
        raise SpeccError(f"{folder / taken[0]} is not from specc compare; choose another --output")


def write(folder: Path, report: dict[str, Any]) -> None:
    contents = {_JSON: json.dumps(report, indent=1) + "\n", _CSV: _table(report), _HTML: _page(report)}
    with _writing(folder):
        for name, text in contents.items():
            (folder / f".{name}").write_bytes(text.encode("utf-8", "replace"))
        for name in contents:
            (folder / f".{name}").replace(folder / name)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpeccError(f"cannot write {folder}: {error.strerror}; choose another --output") from error


def _page(report: dict[str, Any]) -> str:
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(template).render(report=report, wording=wording)


def _table(report: dict[str, Any]) -> str:
    rows = [
        {
            "format_version": FORMAT_VERSION,
            "target": report["target"],
            **{key: case[key] for key in ("batch", "context", "temperature")},
            "variant": row["name"],
            **{key: described[key] for key in ("drafter", "draft_tokens", "without")},
            **{key: described["compile_options"][key] for key in ("fusion", "weights", "backend")},
            **{
                f"{key}{'' if part == 'value' else f'_{part}'}": value
                for key in ("tokens_per_second", "speedup")
                for part, value in row[key].items()
            },
            **{key: row[key] for key in ("verdict", "tokens_per_round")},
            "acceptance": " ".join(f"{each:.3f}" for each in row["acceptance"]),
            **{f"{part}_seconds": value for part, value in row["round_seconds"].items()},
            **{key: row[key] for key in ("calls_per_round", "launches_per_round", "weight_bytes_per_round")},
            **{key: row[key] for key in ("roofline_share", "peak_memory_bytes", "equals_plain")},
            "divergence": wording.divergence(row),
            "caveats": " ".join(report["caveats"]),
            "sample_prompt": case["sample_prompt"],
            "sample_answer": "".join(each["text"] for each in row["sample"]),
            "is_settled": row["is_settled"],
            "time_to_first_token": row["time_to_first_token"]["value"],
            "kl_divergence": row["kl_divergence"] and row["kl_divergence"]["nats"],
        }
        for case in report["cases"]
        for row, described in zip(case["variants"], report["variants"], strict=True)
    ]
    writer = csv.writer(text := io.StringIO())
    writer.writerows([rows[0].keys(), *(map(_inert, row.values()) for row in rows)])
    return "\ufeff" + text.getvalue()  # the mark tells a spreadsheet that this is UTF-8


def _inert(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    is_risky = isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if is_risky else value
