"""Keeps what libraries print and raise down to one line of our own."""

import errno
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from specc.runtime.errors import SpeccError

TRUST_CODE = "pass --trust-code (trust_code=True), which runs code from the file, only if you trust it"

_NOISY_LOGGERS = ("transformers", "peft", "torch.export", "torch._export")
_SHORTAGES = {
    errno.ENOMEM: ("out of memory", "free some, or raise this process's limit (ulimit -v)"),
    errno.EMFILE: ("too many open files", "raise this process's limit (ulimit -n)"),
    errno.ENOSPC: ("the disk is full", "free some space"),
}


def one_line(text: object, limit: int = 200) -> str:
    """Text from a file or a library, made short and safe to print."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text)[: 4 * limit]).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def refusal(subject: object, cause: str, way_out: str) -> SpeccError:
    return SpeccError(one_line(f"{subject} {cause}; {way_out}", limit=2000))


def some_of(names: Iterable[str], shown: int = 3) -> str:
    ordered = sorted(names)
    listed = ", ".join(one_line(name) for name in ordered[:shown])
    return listed if len(ordered) <= shown else f"{listed} and {len(ordered) - shown} more"


def shortage(error: Exception) -> tuple[str, str] | None:
    """The cause and way out, if the machine ran out of something. Native libraries say so only in words."""
    if isinstance(error, MemoryError):
        return _SHORTAGES[errno.ENOMEM]
    return next((each for code, each in _SHORTAGES.items() if os.strerror(code) in str(error)), None)


def unforeseen(error: Exception) -> str:
    """The rest of a sentence about a step that raised something other than a refusal."""
    cause, way_out = shortage(error) or (
        f"{type(error).__name__}: {one_line(error)}".removesuffix(": "),
        "unless your own code raised that, please report it with the model",
    )
    return f"failed ({cause}); {way_out}"


@contextmanager
def refusing(subject: object, cause: str, way_out: str) -> Iterator[None]:
    """Turns any failure into a refusal: parsers raise every kind of exception on a bad file."""
    try:
        yield
    except SpeccError:
        raise
    except Exception as error:
        if shortage(error):  # the file may well be sound
            raise SpeccError(one_line(f"reading {subject} {unforeseen(error)}", limit=2000)) from error
        raise refusal(subject, f"{cause} ({one_line(error) or type(error).__name__})", way_out) from error


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silences warnings and loading bars for a while. What matters in them is checked and refused."""
    from transformers.utils import logging as transformers_logging

    loggers = [logging.getLogger(name) for name in _NOISY_LOGGERS]
    levels = [logger.level for logger in loggers]
    # The public switch would also hide the Hub's download bars.
    bars = transformers_logging._tqdm_active
    try:
        transformers_logging._tqdm_active = False
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers_logging._tqdm_active = bars
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
