"""Arguments that several commands share, and the parsers of those that are more than a number."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from specc.runtime.errors import SpeccError

ArtifactPath = Annotated[Path, typer.Argument(metavar="ARTIFACT", help="A folder written by specc compile.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="CPU threads. By default, every core.")]
Gpu = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Which of the visible GPUs to use. By default, 0.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Keep going past end ids.")]
Temperature = Annotated[
    float | None, typer.Option(metavar="T", help="Sample at this temperature; 0 is greedy.")
]
DraftTokens = Annotated[
    str, typer.Option(metavar="auto|N", help="Drafts verified a round; 0 is plain decoding.")
]
Tree = Annotated[
    bool | None,
    typer.Option(
        "--tree/--chain", help="The shape of the drafts. By default a tree for auto, and a chain for N."
    ),
]
CacheGb = Annotated[
    float | None, typer.Option(metavar="GB", help="The most memory for keys and values, over all requests.")
]
TemplateKwargs = Annotated[
    str | None,
    typer.Option(metavar="JSON", help='Variables for the chat template, as {"enable_thinking": false}.'),
]
Tokenizer = Annotated[
    str | None, typer.Option(metavar="T", help="Where to find a tokenizer, in place of the model's own.")
]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code", help="Load a pickled model. This runs code from the file: only if you trust it."
    ),
]

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def in_panel(panel: str, metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel)


def parse_ids(text: str, name: str) -> list[int]:
    """`1,2,3`, also with spaces or inside brackets, as Python and JSON print lists."""
    inner = text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",").strip()
    words = re.split(r"\s*,\s*|\s+", inner) if inner else []
    for word in words:
        if not _WHOLE_NUMBER.fullmatch(word):
            raise SpeccError(f"{name} must be token ids such as 1,2,3, but has {word[:40]!r}")
    return [int(word) for word in words]


def parse_draft_tokens(text: str) -> int | str:
    """Other words pass through, to be judged where every option is."""
    return int(text) if _WHOLE_NUMBER.fullmatch(text) else text


def parse_logit_bias(pairs: list[str]) -> dict[int, float]:
    bias = {}
    for pair in pairs:
        token, _, value = pair.partition("=")
        try:
            bias[int(token)] = float(value)
        except ValueError:
            raise SpeccError(f"--logit-bias must be ID=BIAS, such as 198=-5, not {pair!r}") from None
    return bias


def parse_template_kwargs(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        raise SpeccError('--chat-template-kwargs must be JSON, such as {"enable_thinking": false}') from None
