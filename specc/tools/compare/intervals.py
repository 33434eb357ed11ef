"""95% intervals over repeats. Times vary by factors, so they are taken over logarithms."""

import math
import statistics
from collections.abc import Sequence

# Student's t at 97.5%, by degrees of freedom. Past these, the series in `_quantile` is within 0.2%.
_QUANTILES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}
_NEGLIGIBLE = 0.03


def interval(values: Sequence[float]) -> dict[str, float]:
    logarithms = [math.log(each) for each in values]
    mean = statistics.fmean(logarithms)
    margin = _quantile(len(values) - 1) * statistics.stdev(logarithms) / len(values) ** 0.5
    return {"value": math.exp(mean), "low": math.exp(mean - margin), "high": math.exp(mean + margin)}


def ratio(values: Sequence[float], others: Sequence[float]) -> dict[str, float]:
    """Paired by repeat, which cancels the machine's drift."""
    return interval([one / other for one, other in zip(values, others, strict=True)])


def is_settled(behind: dict[str, float]) -> bool:
    """Whether a ratio to the fastest shows that it is slower, or that it is as good as equal."""
    return behind["high"] < 1 or behind["low"] >= 1 - _NEGLIGIBLE


def _quantile(freedom: int) -> float:
    return _QUANTILES.get(freedom, 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3)
