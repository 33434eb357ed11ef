"""Figures with their spread. Speed drifts, so only ratios of neighbouring measurements mean much."""

import statistics
from collections.abc import Sequence


def with_range(figure: float, values: Sequence[float], digits: int = 2) -> str:
    return f"{figure:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, then the range."""
    return with_range(statistics.median(values), values, digits)


def ratios(values: Sequence[float], bases: Sequence[float]) -> list[float]:
    return [value / base for value, base in zip(values, bases, strict=True)]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)
