"""Text on standard input as all or part of one prompt."""

import io
import select
import sys
from contextlib import suppress

from specc.cli.terminal import note
from specc.runtime.errors import SpeccError

_WAIT_SECONDS = 0.5  # a script may leave an idle pipe on standard input
_MOST_CHARACTERS_A_TOKEN = 64  # far above any text's mean; it bounds an endless pipe


def read_as_utf8() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        # Bad bytes survive as surrogates, which the tokenizer refuses by position.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)


def with_piped_text(prompt: str, context: int) -> str:
    """`-` stands for all of standard input. Any other prompt comes after what is piped in."""
    if prompt == "-":
        return _read(context)
    if sys.stdin is None or sys.stdin.isatty():
        return prompt
    if not _is_ready():
        note("Standard input was silent, so it was ignored; the prompt `-` waits for it.")
        return prompt
    piped = ""
    with suppress(OSError):  # nohup leaves one that cannot be read
        piped = _read(context).rstrip()
    return "\n\n".join(filter(None, (piped, prompt)))


def _is_ready() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], _WAIT_SECONDS)[0])
    except io.UnsupportedOperation:  # it is in memory
        return True


def _read(context: int) -> str:
    read_as_utf8()
    most = context * _MOST_CHARACTERS_A_TOKEN
    text = sys.stdin.read(most + 1) if sys.stdin else ""
    if len(text) > most:
        raise SpeccError(
            f"standard input is too long for the context of {context} tokens; "
            "shorten it, or allow more with --context"
        )
    return text
