"""The one description of attention, which the op's definition and every kernel read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from specc.ir.descriptions import Description

T = TypeVar("T")
LEAST_SCALE = 1e-30  # of integer codes, so that its inverse is finite


@dataclass(frozen=True)
class KvHeads(Description):
    """What a KV cache holds for each token: `count` keys and as many values.

    With `values_in_keys`, a value is the first columns of its key, and is not stored again. The key must be
    the wider.

    With 8 or 16 `bits`, each key and each value is stored as integer codes and one float32 scale, and the
    cache's elements are int32 words.
    """

    count: int
    key_width: int
    value_width: int
    values_in_keys: bool = False
    bits: int = 0

    @property
    def code_widths(self) -> tuple[int, int]:
        """Of a key and of a value, which are padded to whole vectors."""
        return self.key_width + -self.key_width % 16, self.value_width + -self.value_width % 16

    @property
    def largest_codes(self) -> tuple[int, int]:
        """16-bit codes leave room in a 32-bit sum for the queries' and the softmax's precision."""
        return (127, 127) if self.bits == 8 else (8191, 4095)

    @property
    def slot_width(self) -> int:
        if self.bits:
            return self.count * (sum(self.code_widths) * self.bits // 32 + 2)
        return self.count * (self.key_width + (0 if self.values_in_keys else self.value_width))


@dataclass(frozen=True)
class Reach(Description):
    """Which keys a query sees: those of its ancestors, and its own.

    If not `causal`, it also sees its sequence's later rows, which must be a chain. A `window` keeps only
    keys fewer than that many positions away. If it is `anchored`, it keeps those of the call's rows and of
    that many positions before the sequence's first row. A `chunk` cuts the positions into runs of that
    length, and hides the runs before the query's.
    """

    window: int = 0
    causal: bool = True
    anchored: bool = False
    chunk: int = 0

    @property
    def span(self) -> int:
        """No key is seen from more positions later than this. 0 if there is no such limit."""
        return min(filter(None, (self.window, self.chunk)), default=0)


@dataclass(frozen=True)
class Attention(Description):
    """Grouped-query attention. The queries are as wide as the keys, and each KV head serves an equal share.

    A score is `scale * q @ k`, and then `softcap * tanh(score / softcap)` unless that is 0. With `alibi`,
    the query head's slope times the key's distance is then subtracted. A key that is fewer than `relative`
    positions back gets the query's own bias for that distance. With `sinks`, the softmax has one more score,
    the query head's sink, whose value is 0.
    """

    heads: KvHeads
    scale: float
    reach: Reach = Reach()
    softcap: float = 0.0
    sinks: bool = False
    alibi: bool = False
    relative: int = 0

    def operands(self, per_head: Sequence[T]) -> list[T | None]:
        """The sinks, the slopes and the biases, of which `per_head` has those in use.

        Each has columns for each query head. They are not part of the description, so layers share a kernel.
        """
        given = iter(per_head)
        return [next(given) if is_used else None for is_used in (self.sinks, self.alibi, self.relative)]
