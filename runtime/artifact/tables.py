"""Columns of the index tables that describe a round. The artifact records their names."""

from enum import IntEnum, IntFlag

MAX_END_IDS = 32
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
CANDIDATES = 4  # tokens that a drafter gives for one row
NO_TOKEN = -1  # the target's pick at a row whose logits are not finite
STEP_LANES = 3  # rows that one sequence may have in a drafting step
DRAFT_TABLE = "draft_table"  # its name among a program's state


class Row(IntEnum):
    """A sequence's rows are adjacent, in consecutive slots, and parents come first.

    So a row whose slot equals its position has all its ancestors at their positions too.
    """

    SEQUENCE = 0
    POSITION = 1
    SLOT = 2
    PARENT = 3  # a row of the same table; -1 when the ancestors are in the cache, at their positions


class Scored(IntEnum):
    """The rows whose logits are read: each sequence's anchor and the drafts after it."""

    ROW = 0
    MASKED = 1  # whether its row of `masks` applies


class SequenceField(IntEnum):
    FIRST_ROW = 0
    ROW_COUNT = 1
    FIRST_SCORED = 2
    SCORED_COUNT = 3  # its last rows; 0 for a chunk in the middle of a prompt
    NEXT_TOKEN = 4  # the prompt token after such a chunk
    PROMPT_LENGTH = 5
    TOKENS_LEFT = 6
    MIN_LENGTH = 7  # end ids cannot be picked for positions below this
    END_COUNT = 8
    BIAS_COUNT = 9
    SEED_LOW = 10
    SEED_HIGH = 11
    CHOICE = 12
    TOP_K = 13
    TOP_LOGPROBS = 14  # -1: no log-probabilities
    DRAFT_STEPS = 15  # -1: leave the drafter alone; 0: absorb only
    ABSORBED = 16  # positions in the drafter's cache
    ROUND = 17  # those that this call has run
    TREE_SIZE = 18  # the most drafts to propose as a tree; 0: the drafter's chain
    TEACHES = 19  # whether its rows enter the draft table


class Sampling(IntEnum):
    TEMPERATURE = 0
    TOP_P = 1
    MIN_P = 2
    REPETITION_PENALTY = 3
    FREQUENCY_PENALTY = 4
    PRESENCE_PENALTY = 5
    MIN_SURVIVAL = 6  # drafting stops once the product of confidences is below this
    # Calibration: factors on the odds of a draft, by its origin. ASIDE_ODDS is always 1.
    FIRST_ODDS = 7
    RIVAL_ODDS = 8
    BESIDE_ODDS = 9
    ALONE_ODDS = 10
    ASIDE_ODDS = 11
    TABLE_BESIDE_ODDS = 12
    TABLE_ALONE_ODDS = 13


class Outcome(IntEnum):
    COUNT = 0  # tokens committed
    ANCHOR = 1  # position of the newest token, which the target has not read
    LAST_ROW = 2  # the last accepted row
    DRAFT_STEPS = 3  # as asked, but -1 once the sequence has ended
    DRAFTED = 4  # steps taken
    ABSORBED = 5
    PROPOSED = 6  # drafts


class Origin(IntFlag):
    """Of a draft."""

    CHAIN = 1  # the drafter's first choice, as are all its ancestors
    FIRST = 2  # the drafter's first choice
    RIVAL = 4  # one of its other choices
    COPY_BESIDE = 8  # copied from earlier in the text, where the drafter has candidates too
    COPY_ALONE = 16
    ASIDE = 32  # after a rival, which a block drafter did not foresee
    TABLE_BESIDE = 64  # owes most of its chance to the draft table
    TABLE_ALONE = 128


# The origins whose odds are calibrated, and the column of `Sampling` that holds each one's factor.
ODDS_COLUMNS = {
    Origin.FIRST: Sampling.FIRST_ODDS,
    Origin.RIVAL: Sampling.RIVAL_ODDS,
    Origin.COPY_BESIDE: Sampling.BESIDE_ODDS,
    Origin.COPY_ALONE: Sampling.ALONE_ODDS,
    Origin.TABLE_BESIDE: Sampling.TABLE_BESIDE_ODDS,
    Origin.TABLE_ALONE: Sampling.TABLE_ALONE_ODDS,
}


class Entry(IntEnum):
    """Of the draft table. There are `CANDIDATES` tokens, and a weight for each."""

    KEY = 0
    COUNT = 1  # rows that it has seen; 0 if it is empty
    TOKENS = 2
    WEIGHTS = TOKENS + CANDIDATES


ENTRY_WIDTH = Entry.WEIGHTS + CANDIDATES


class SlotField(IntEnum):
    """Where a sequence's recurrent state is. The numbers of the `ACCEPTED` entries follow, oldest first."""

    SOURCE = 0  # the slot that is read; -1 for a state of zeros
    DESTINATION = 1  # the slot that is written, which may be the same
    FIRST_ROW = 2
    KEPT = 3  # its first rows, which enter the state: a chunk of prefill, or the anchor
    DRAFTS = 4  # its other rows, which are only logged
    ACCEPTED = 5  # entries of the source's log that come before its first row


class Move(IntEnum):
    SEQUENCE = 0
    SOURCE = 1
    DESTINATION = 2


_TABLES = {
    "row": Row,
    "scored": Scored,
    "sequence": SequenceField,
    "sampling": Sampling,
    "outcome": Outcome,
    "origin": Origin,
    "slot": SlotField,
}
COLUMNS = {name: tuple(map(str.lower, table.__members__)) for name, table in _TABLES.items()}
