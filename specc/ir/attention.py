"""The one description of attention, which the op's definition and every kernel read."""

from dataclasses import dataclass

from specc.ir.descriptions import Description


@dataclass(frozen=True)
class KvHeads(Description):
    """What a KV cache holds for each token: `count` keys and as many values."""

    count: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class Reach(Description):
    """Which keys a query sees: those of its ancestors, and its own.

    If not `causal`, it also sees its sequence's later rows, which must be a chain. A `window` keeps only
    keys fewer than that many positions away. If it is `anchored`, it keeps those of the call's rows and of
    that many positions before the sequence's first row.
    """

    window: int = 0
    causal: bool = True
    anchored: bool = False


@dataclass(frozen=True)
class Attention(Description):
    """Grouped-query attention. The queries are as wide as the keys, and each KV head serves an equal share.

    A score is `scale * q @ k`, and then `softcap * tanh(score / softcap)` unless that is 0.
    """

    heads: KvHeads
    scale: float
    reach: Reach = Reach()
    softcap: float = 0.0
