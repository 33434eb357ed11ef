"""What the engine is asked for, and what it has produced so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import eq
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length"]
Mask = NDArray[np.uint8]  # a bit for each token


@dataclass(frozen=True)
class SamplingParams:
    """How a token is picked. The defaults are greedy. Values are validated before they get here."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0  # 0 <= seed < 2**64
    choice: int = 0  # which of several answers to one prompt and seed


@dataclass(frozen=True)
class TokenLogprobs:
    """Log-probabilities from the target's own logits, before penalties, bias and temperature."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Verification:
    """One pass of the target over an anchor and its drafts."""

    drafted: list[int]
    accepted: int
    parents: list[int] | None = None  # in a tree: an earlier draft for each, or -1 for the anchor

    @classmethod
    def of(cls, drafts: Sequence[int], rows: Sequence[int] | None, committed: list[int]) -> "Verification":
        """`rows` gives each row's parent, the anchor being row 0. The accepted path is listed first."""
        if rows is None:
            return cls(list(drafts), sum(map(eq, drafts, committed)))
        path = [0]
        for row, token in enumerate(drafts, 1):
            if rows[row] == path[-1] and committed[len(path) - 1 : len(path)] == [token]:
                path.append(row)
        places = {row: i for i, row in enumerate(dict.fromkeys([*path, *range(len(rows))]), -1)}
        order = list(places)[1:]
        return cls([drafts[row - 1] for row in order], len(path) - 1, [places[rows[row]] for row in order])


class Grammar(Protocol):
    def masks(self, drafts: Sequence[int], parents: Sequence[int]) -> dict[int, Mask]:
        """For the anchor's row and each draft's that may be reached. Raises SpeccError if it cannot go on."""

    def allows(self, path: tuple[int, ...], token: int) -> bool:
        """Whether the token may follow the anchor and then `path`, each token of which was allowed.

        It computes no mask, so it may also allow a spelling that the mask will not.
        """

    def forced(self, path: tuple[int, ...]) -> tuple[int, float] | None:
        """If the text after such a path is fixed: its first token, and the chance that it is spelled so."""

    def advance(self, tokens: Sequence[int]) -> int:
        """Follows the tokens that a round accepted, and returns how many of them stand."""

    def restart(self, tokens: Sequence[int]) -> None:
        """Forgets all but these."""


@dataclass(eq=False)
class Request:
    """One sequence. The engine appends to the fields from `token_ids` on as rounds finish."""

    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    end_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    top_logprobs: int | None = None  # None: no log-probabilities at all
    draft_tokens: int | None = None  # None: chosen each round; 0: plain decoding
    tree: bool = False
    grammar: Grammar | None = None
    prompt_top_logprobs: int | None = None  # None: the prompt is not scored, and max_tokens is at least 1

    token_ids: list[int] = field(default_factory=list)  # an end id that stopped it is the last
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # from its second token on
    verifications: list[Verification] = field(default_factory=list)  # prefill is not one
    origins: list[int] | None = None  # if set to a list: each token's `Origin`, or 0 if it was no draft
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None  # of the prompt; None until it is admitted
    error: str | None = None  # why it was dropped

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.token_ids)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt."""
        return range(
            len(self.prompt_logprobs), 0 if self.prompt_top_logprobs is None else len(self.prompt) - 1
        )

    def text(self, start: int, count: int) -> list[int]:
        """Of the prompt and the output together."""
        given = self.prompt[start : start + count]
        return (
            given + self.token_ids[(first := max(start - len(self.prompt), 0)) : first + count - len(given)]
        )
