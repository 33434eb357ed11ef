"""The most that one round holds. Imports no torch, so that options can be checked without it."""

from dataclasses import dataclass

MAX_DRAFTS = 63
LEAST_ROWS = MAX_DRAFTS + 1


@dataclass(frozen=True)
class BatchLimits:
    sequences: int = 32
    rows: int = 288
