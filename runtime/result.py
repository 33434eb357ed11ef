"""What a generation returns."""

from dataclasses import dataclass, field
from typing import Any

from specc.runtime.engine.request import FinishReason, TokenLogprobs


class _Record(dict[str, Any]):
    """A dict, ready for JSON, whose keys also read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Round(_Record):
    """One verification: the drafts, and how many of them are in the output."""

    drafted: list[int]
    accepted: int
    parents: list[int]  # only for a tree, whose accepted path is listed first


class Stats(_Record):
    """The first token comes from prefill, so the rates count the tokens after it. Times are in seconds."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    time_to_first_token: float
    decode_seconds: float
    tokens_per_second: float
    tokens_per_round: float
    rounds: list[Round]


class RequestedCall(_Record):
    """As a message's `tool_calls` takes it back. `arguments` is None if a limit cut them short."""

    id: str
    name: str
    arguments: dict[str, Any] | None


@dataclass(frozen=True)
class Result:
    text: str | None  # None without a tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprobs] | None  # None unless asked for
    seed: int | None  # None for greedy decoding, which uses none
    chat_template_kwargs: dict[str, Any]  # recorded, since a switch such as thinking changes acceptance
    prompt_logprobs: list[TokenLogprobs] | None = None  # if asked for: from the prompt's second token on
    # A chat's `text`, taken apart. For any other prompt, `content` is the text.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[RequestedCall] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """The object that `specc run --json` prints."""
        lists = {"logprobs": self.logprobs, "prompt_logprobs": self.prompt_logprobs}
        return vars(self) | {name: [*map(_logprobs_json, each)] for name, each in lists.items() if each}


def _logprobs_json(entry: TokenLogprobs) -> dict[str, Any]:
    def pair(token_id: int, logprob: float) -> dict[str, Any]:
        # JSON has no infinity, which a model that rules a token out can give.
        return {"token_id": token_id, "logprob": max(logprob, -3.4e38)}

    return pair(entry.token_id, entry.logprob) | {"top": [pair(*other) for other in entry.top]}
