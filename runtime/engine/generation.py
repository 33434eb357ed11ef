"""One request on its way from the engine's ids to text and a result."""

import time
from collections import deque

from specc.runtime.engine.request import FinishReason, Request
from specc.runtime.options import Options
from specc.runtime.result import Result, Round, Stats
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.stop_strings import StopStrings
from specc.runtime.text.tokenizer import Tokenizer


class Generation:
    """Reads new ids one at a time, so that where a round happened to end changes nothing."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, options: Options) -> None:
        self.request, self._options = request, options
        self.unread: deque[str] = deque()  # pieces that no stream has taken yet
        self.result: Result | None = None
        self.abandoned = self.is_streamed = self._has_token = False
        self._detokenizer = Detokenizer(tokenizer) if tokenizer else None
        self._stops = StopStrings(options.stop)
        self._pieces: list[str] = []
        self.count = 0
        self._started = self._first_token_at = 0.0

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def catch_up(self) -> None:
        """Take in what the last round added. Sets `result` if the output has ended."""
        request, now = self.request, time.perf_counter()
        if not self._has_token:
            self._first_token_at, self._has_token = now, bool(request.token_ids)
        if not (self.is_streamed or self._options.stop or request.finish_reason):
            return  # between rounds the tokenizer is out of the caches, and nobody waits for the text
        text = ""
        while self.count < len(request.token_ids) and not self._stops.found:
            token = request.token_ids[self.count]
            self.count += 1
            text += self._release(self._text_of(token))
        if request.finish_reason and self._detokenizer and not self._stops.found:
            text += self._release(self._detokenizer.flush()) + self._stops.flush()
        if text:
            self._pieces.append(text)
            self.unread.append(text)
        if reason := ("stop" if self._stops.found else request.finish_reason):
            self.result = self._result(reason, now)

    def _text_of(self, token: int) -> str:
        if self._detokenizer is None:
            return f",{token}" if self.count > 1 else str(token)
        is_end_id = self.request.finish_reason == "stop" and self.count == len(self.request.token_ids)
        return "" if is_end_id else self._detokenizer.push(token)

    def _release(self, text: str) -> str:
        return self._stops.push(text, may_stop=self.count > self.request.min_tokens)

    def _result(self, reason: FinishReason, now: float) -> Result:
        request, rounds = self.request, self._rounds()
        decoded, seconds = self.count - 1, now - self._first_token_at
        return Result(
            text="".join(self._pieces) if self._detokenizer else None,
            token_ids=request.token_ids[: self.count],
            finish_reason=reason,
            stats=Stats(
                prompt_tokens=len(request.prompt),
                cached_tokens=request.cached_tokens or 0,
                generated_tokens=self.count,
                time_to_first_token=self._first_token_at - self._started,
                decode_seconds=seconds,
                tokens_per_second=decoded / seconds if seconds else 0.0,
                tokens_per_round=decoded / len(rounds) if rounds else 1.0,
                rounds=rounds,
            ),
            logprobs=None if request.top_logprobs is None else request.logprobs[: self.count],
            seed=request.sampling.seed if request.sampling.temperature else None,
            chat_template_kwargs=dict(self._options.chat_template_kwargs),
        )

    def _rounds(self) -> list[Round]:
        """Drafts accepted beyond the end of the output do not count."""
        rounds = []
        left = self.count - 1
        for verification in self.request.verifications:
            if left <= 0:
                break
            rounds.append(
                Round(drafted=list(verification.drafted), accepted=min(verification.accepted, left))
            )
            if verification.parents:
                rounds[-1]["parents"] = verification.parents
            left -= verification.accepted + 1
        return rounds
