"""One sequence's part of a round, and what came of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from specc.runtime.artifact.tables import NO_TOKEN
from specc.runtime.engine.request import Mask, Request, TokenLogprobs
from specc.runtime.speculation.drafts import EVEN_ODDS, NO_DRAFTS, Drafts

SPARE_SLOT = 0  # of recurrent state. No sequence owns it, so checks and timings may write on it.
SPARE_PAGE = 0  # likewise, of the pages of sliding-window layers


@dataclass(slots=True)
class Block:
    """One sequence's rows. The last `scored` of them are its anchor and the drafts after it."""

    request: Request
    pages: Sequence[int]
    start: int  # positions already in the target's cache
    tokens: Sequence[int]
    scored: int
    parents: Sequence[int] | None = None  # a row of this block for each, the first being -1; None for a chain
    masks: Mapping[int, Mask | None] | None = None  # by scored row; None for one that is yet to come
    draft_steps: int = -1  # -1: leave the drafter alone; 0: absorb only
    min_survival: float = 0.0
    absorbed: int = 0  # positions in the drafter's cache
    tree_size: int = 0  # of the next drafts; 0 for a chain
    teaches: bool = False  # the draft table, with its scored rows
    odds: Mapping[str, float] = field(default_factory=lambda: EVEN_ODDS)  # by column
    slots: Sequence[int] = (SPARE_SLOT, SPARE_SLOT)  # of recurrent state: the one read, and the one written
    window_pages: Sequence[int] | None = None  # as `pages`, for sliding-window layers
    watched: Sequence[int] = ()  # rows of prefill that score the prompt's next token
    offered: Drafts | None = None  # those that its drafts were chosen from; None in prefill

    def window_table(self, total: int) -> Sequence[int]:
        """By default one for each different page, in a ring from the spare on, which serves one sequence."""
        if self.window_pages is not None:
            return self.window_pages
        ring = {page: (SPARE_PAGE + n) % total for n, page in enumerate(dict.fromkeys(self.pages))}
        return [ring[page] for page in self.pages]


@dataclass(slots=True)
class BlockResult:
    """`committed` stops short of a row that gave no valid token, so it is empty if the anchor's gave none.

    Otherwise that row is the next round's anchor, and fails there, just as it would in plain decoding.
    """

    committed: list[int]
    logprobs: list[TokenLogprobs]
    absorbed: int
    steps: int  # that the drafter took
    drafts: Drafts
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # fewer than the watched rows if one was not finite

    def valid(self) -> "BlockResult":
        """The program writes `NO_TOKEN` for such a row, and this cuts it off."""
        return self.first(self.committed.index(NO_TOKEN)) if NO_TOKEN in self.committed else self

    def first(self, count: int) -> "BlockResult":
        """With only that many tokens committed. The drafts followed the last, and go with it."""
        if count == len(self.committed):
            return self
        return replace(
            self, committed=self.committed[:count], logprobs=self.logprobs[:count], drafts=NO_DRAFTS
        )
