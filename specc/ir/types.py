"""Every value in a graph is a matrix with one row for each token, sequence, page or slot of state."""

from dataclasses import dataclass, replace

from specc.runtime.artifact.plan import STATE_SPACES

LARGEST_CACHED = 3e38  # float32's last few values round to infinity in bfloat16
PAGE_SIZE = 32
ITEM_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Type:
    """`extent` names the row count, known when the round runs and at most `capacity`.

    A weight has no extent, and `capacity` rows. One with a single row is broadcast.
    """

    extent: str | None
    capacity: int
    width: int
    dtype: str = "float32"

    @property
    def is_state(self) -> bool:
        """Whether it outlasts a round."""
        return self.extent in STATE_SPACES

    def floats(self, width: int) -> "Type":
        return replace(self, width=width, dtype="float32")

    def integers(self, width: int) -> "Type":
        return replace(self, width=width, dtype="int32")


def paged(width_per_slot: int, dtype: str) -> Type:
    """State with one row a page. The runtime chooses how many pages there are."""
    return Type("pages", 0, PAGE_SIZE * width_per_slot, dtype)


def slotted(width: int) -> Type:
    """Recurrent state, with one row for each sequence or checkpoint. The runtime chooses how many."""
    return Type("slots", 0, width)
