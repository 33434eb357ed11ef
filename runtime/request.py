"""What the engine is asked for, and what it has produced so far."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]

MAX_END_IDS = 32
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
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


@dataclass(frozen=True)
class Verification:
    """One pass of the target over an anchor and its drafts."""

    drafted: list[int]
    accepted: int


@dataclass(eq=False)
class Request:
    """One sequence. The engine appends to the fields below `draft_tokens` as rounds finish."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_ids: tuple[int, ...] = ()
    min_tokens: int = 0
    top_logprobs: int | None = None  # None: no log-probabilities at all
    draft_tokens: int | None = None  # None: chosen each round; 0: plain decoding

    token_ids: list[int] = field(default_factory=list)  # an end id that stopped it is the last
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    verifications: list[Verification] = field(default_factory=list)  # prefill is not one
    finish_reason: FinishReason | None = None
