"""Tells the program where each sequence's recurrent state is, and which logged drafts to replay."""

from collections.abc import Sequence

from specc.runtime.artifact.tables import SlotField
from specc.runtime.engine.blocks import Block


class SlotTable:
    """A round leaves a slot with the state after its anchor, and a log of the drafts that followed.

    So the slot can be read at any position along the accepted path. The reader's start says how far to go,
    and the host is free to keep fewer tokens than the program accepted.
    """

    def __init__(self, columns: Sequence[str], max_drafts: int) -> None:
        self._order, self._max_drafts = [SlotField[name.upper()] for name in columns], max_drafts
        self._logged: dict[int, tuple[int, Sequence[int]]] = {}  # positions in the state, and the path on
        self._running: dict[int, tuple[Block, int, int]] = {}

    def row(self, number: int, block: Block, first_row: int) -> list[int]:
        source, destination = block.slots
        length, path = self._logged.get(source, (0, ()))
        path = path[: max(block.start - length, 0)]
        # More rows than any drafter proposes are a text that is being scored, and all are kept.
        drafts = block.scored - 1 if 0 < block.scored <= self._max_drafts + 1 else 0
        assert drafts or not block.parents
        kept = len(block.tokens) - drafts
        self._running[number] = block, first_row, kept
        fields = source if block.start else -1, destination, first_row, kept, drafts, len(path)
        return [*(fields[each] for each in self._order), *path]

    def note(self, number: int, last_row: int) -> None:
        """After the round. A tree's path ends at `last_row`, and a chain's is all of it."""
        block, first_row, kept = self._running.pop(number)
        parents, path = block.parents or range(-1, len(block.tokens)), list[int]()
        row = last_row - first_row if block.parents else len(block.tokens) - 1
        while row >= kept:
            path.insert(0, row - kept)
            row = parents[row]
        self._logged[block.slots[1]] = block.start + kept, path
