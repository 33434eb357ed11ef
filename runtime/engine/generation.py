"""One request on its way from the engine's ids to text and a result."""

import io
import time
from collections.abc import Collection

from specc.runtime.engine.request import FinishReason, Request
from specc.runtime.options import Options
from specc.runtime.result import Result, Round, Stats
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.parsing import AnswerStart, ReasoningSplitter
from specc.runtime.text.stop_strings import StopStrings
from specc.runtime.text.tokenizer import Tokenizer


class Generation:
    """Reads new ids one at a time, so that where a round happened to end changes nothing.

    A chat's answer is a text of its own, whose reasoning no stop string ends. Any other continues its prompt.
    The special tokens in `hidden` are markup: a parser finds them in `with_markup`, and `pieces` lack them.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        options: Options,
        chat: AnswerStart | None = None,
        hidden: Collection[int] = (),
    ) -> None:
        self.request, self._tokenizer, self._options, self._chat = request, tokenizer, options, chat
        self.pieces: list[str] = []  # of the text; it only grows
        self._hidden = hidden
        self.result: Result | None = None
        self.is_streamed = self.is_abandoned = self._has_token = False
        self._started = self._first_token_at = self._last_round_at = 0.0
        self._checkpoint = 0, 0  # the request's tokens and verifications after its last whole round
        self._repeated = 0  # characters to come that were given out before a rewind
        self._start_reading()

    @property
    def is_text_awaited(self) -> bool:
        """Before the output has ended."""
        return self.is_streamed or bool(self._options.stop)

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def catch_up(self) -> None:
        """Take in what the last round added, and note its time. Call it between rounds."""
        request, self._last_round_at = self.request, time.perf_counter()
        if not self._has_token:
            self._first_token_at, self._has_token = self._last_round_at, bool(request.token_ids)
        if not request.finish_reason:
            self._checkpoint = len(request.token_ids), len(request.verifications)
        if self.is_text_awaited or request.finish_reason:  # the tokenizer is cold after a round
            self.read(len(request.token_ids), request.finish_reason)

    def read(self, tokens: int, finish_reason: FinishReason | None) -> None:
        """Up to where some round ended, even if others have followed. Sets `result` at the output's end."""
        text = ""
        while self.count < tokens and not self._stops.found:
            token = self.request.token_ids[self.count]
            self.count += 1
            text += self._release(self._text_of(token, finish_reason == "stop" and self.count == tokens))
        if finish_reason and self._detokenizer and not self._stops.found:
            text += self._release(self._detokenizer.flush(), is_last=True) + self._stops.flush()
        start = self.with_markup.tell()
        self.with_markup.write(text)
        if self._hidden_characters:
            text = "".join(each for at, each in enumerate(text, start) if at not in self._hidden_characters)
        text, self._repeated = text[self._repeated :], max(self._repeated - len(text), 0)
        if text:
            self.pieces.append(text)
        if reason := ("stop" if self._stops.found else finish_reason):
            self.result = self._result(reason)

    def rewind(self) -> None:
        """Undo a round that was cut short. Submitted again, the request goes on as after a pre-emption."""
        request, (tokens, verifications) = self.request, self._checkpoint
        del request.token_ids[tokens:], request.logprobs[tokens:], request.verifications[verifications:]
        request.finish_reason = request.error = None
        if request.grammar:
            request.grammar.restart(request.token_ids)
        self._repeated = sum(map(len, self.pieces))
        self._start_reading()
        self.catch_up()

    def _start_reading(self) -> None:
        tokenizer, prompt, stops = self._tokenizer, self.request.prompt, self._options.stop
        is_own_text = self._chat and not self._options.continue_final_message
        self._detokenizer = Detokenizer(tokenizer, () if is_own_text else prompt) if tokenizer else None
        self._stops, self._reasoning = StopStrings(stops), None
        # A stop string that names the end of the reasoning is meant for it.
        if self._chat and stops and not any(self._chat.reasoning.closing in each for each in stops):
            self._reasoning = ReasoningSplitter(self._chat)
        self.with_markup, self._hidden_characters = io.StringIO(newline=""), set[int]()
        self.count = self._decoded = 0  # tokens, and characters
        self.spans: list[range] = []  # the characters that each token has a part in

    def _text_of(self, token: int, is_end_id: bool) -> str:
        if self._tokenizer is None or self._detokenizer is None:
            return f",{token}" if self.count > 1 else str(token)
        if is_end_id or not self._tokenizer.has_text(token):
            self.spans.append(range(0))
            return ""
        start = self._decoded
        if token in self._hidden:  # the detokenizer must not see it, or the text around it could change
            (text,) = self._tokenizer.spellings([token])
            self._hidden_characters.update(range(start, start + len(text)))
        else:
            text = self._detokenizer.push(token)
        self._decoded += len(text)
        self.spans.append(range(start, max(self._decoded, start + 1)))
        return text

    def _release(self, text: str, is_last: bool = False) -> str:
        reasoning, answer = self._reasoning.split(text, is_last) if self._reasoning else ("", text)
        return reasoning + self._stops.push(answer, may_stop=self.count > self.request.min_tokens)

    def _result(self, reason: FinishReason) -> Result:
        request, rounds = self.request, self._rounds()
        decoded, seconds = max(self.count - 1, 0), self._last_round_at - self._first_token_at
        return Result(
            text="".join(self.pieces) if self._detokenizer else None,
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
            prompt_logprobs=None if request.prompt_top_logprobs is None else request.prompt_logprobs,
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
