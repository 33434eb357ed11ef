"""Masks that hold an output to a grammar, at every row of a chain or a tree."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from specc.runtime.engine.request import Mask
from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.options import Limits
from specc.runtime.text.grammar_limits import GrammarTrials
from specc.runtime.text.markup import MAX_SPACE
from specc.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # output with no grammar does not need it installed
    from llguidance import LLMatcher, LLTokenizer

_Path = tuple[int, ...]  # of drafts, from the anchor
_USUAL_SPELLING = 0.8  # a guess at the chance that a model cuts a text into tokens as its tokenizer does


class Vocabulary:
    """A special token counts as text only if the tokenizer shows it, as the parser's does for markup."""

    def __init__(self, tokenizer: Tokenizer | None, limits: Limits) -> None:
        self._tokenizer, self._limits, self._trials = tokenizer, limits, GrammarTrials()
        self.all_but_ends = np.packbits(
            ~np.isin(np.arange(limits.vocabulary), limits.end_ids), bitorder="little"
        )
        self._all = np.packbits(np.ones(limits.vocabulary, bool), bitorder="little")

    @cached_property
    def _guided(self) -> LLTokenizer | None:
        from llguidance import LLTokenizer

        if self._tokenizer is None:
            return None
        try:
            size, ends = max(self._limits.vocabulary, self._tokenizer.size), list(self._limits.end_ids)
            return LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=ends or None)
        except ValueError:  # it reads only tokenizers that work on bytes
            return None

    @cached_property
    def _special(self) -> dict[str, int]:
        """No text in a grammar matches these."""
        tokenizer, guided = self._tokenizer, self._guided
        assert tokenizer and guided
        added = tokenizer.added_tokens().items()
        return {x.content: i for i, x in added if guided.is_special_token(i)}

    @property
    def has_grammars(self) -> bool:
        return bool(self._guided and self._limits.end_ids)

    def require_grammars(self, option: str) -> None:
        if not self.has_grammars:
            raise OptionError(
                f"{option} needs a byte-level tokenizer and an end id; compile with them", option
            )

    def bytes_of(self, token: int) -> bytes:
        if self._guided:
            return self._guided.decode_bytes([token]).removeprefix(
                b"\xff" * self._guided.is_special_token(token)
            )
        return (self._tokenizer.decode([token]) if self._tokenizer else str(token)).encode()

    def shown_bytes(self, token: int) -> bytes:
        return self.bytes_of(token) if self._tokenizer and self._tokenizer.has_text(token) else b""

    def split(self, text: str) -> list[str | int]:
        """Into plain text and special tokens."""
        present = sorted((each for each in self._special if each in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [self._special.get(each, each) for each in parts if each]

    def tokens_of(self, data: bytes) -> list[int]:
        """The bytes may end inside a character."""
        assert self._guided
        tokens = []
        for part in self.split(data.decode(errors="surrogateescape")):
            if isinstance(part, int):
                tokens.append(part)
            else:  # a byte at a time, since a tokenizer may put a space before a text
                for byte in part.encode(errors="surrogateescape"):
                    tokens += self._guided.tokenize_bytes(bytes([byte]))
        return tokens

    def steps_through(self, text: bytes) -> list[tuple[bytes, int]]:
        """Its usual tokens, each with the text before it."""
        assert self._tokenizer
        tokens = self._tokenizer.encode(text.decode(), add_special_tokens=False)
        return list(zip(accumulate(map(self.shown_bytes, tokens), initial=b""), tokens, strict=False))

    def only(self, token: int) -> Mask:
        mask = np.zeros_like(self._all)
        mask[token // 8] = 1 << token % 8
        return mask

    def first_token_of(self, data: bytes) -> int | None:
        assert self._guided
        return next(iter(self._guided.tokenize_bytes(data)), None)

    def mask_of(self, matcher: LLMatcher) -> Mask:
        """A tokenizer may have tokens that the model has no row for."""
        return np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(self._all)] & self._all

    def error_of(self, lark: str, count: int) -> str:
        return _cause(self._trials.error_of(lark, count))

    def matchers(self, lark: str, count: int) -> list[LLMatcher]:
        """Each is compiled afresh, so they share nothing."""
        assert self._guided
        from llguidance import LLMatcher

        matchers, error = list[LLMatcher](), self.error_of(lark, count)
        while not error and len(matchers) < count:
            matchers.append(LLMatcher(self._guided, LLMatcher.grammar_from_lark(lark), log_level=0))
            matchers[-1].compute_bitmask()
            error = matchers[-1].get_error()
        if error:
            raise SpeccError(_cause(error))
        return matchers


def _cause(error: str) -> str:
    return error.strip().partition("\n")[0]


@dataclass(frozen=True)
class Phases:
    """When the grammar holds. It never does in reasoning. If it `waits`, it starts with a trigger."""

    is_reasoning: bool = False  # from the start
    opening: bytes = b""  # of reasoning, if the output may begin with that
    closing: bytes = b""
    waits: bool = False
    first_triggers: tuple[bytes, ...] = ()  # which count only at the start of the answer
    triggers: tuple[bytes, ...] = ()
    budget: int | None = None  # tokens of reasoning, after which its closing is forced


class _Phase(Enum):
    START = auto()  # the output may yet open its reasoning
    REASONING = auto()
    ANSWER = auto()  # a first trigger may yet come
    FREE = auto()
    MATCHING = auto()


@dataclass(frozen=True)
class _State:
    phase: _Phase
    matcher: LLMatcher
    tail: bytes = b""  # the text that a marker may begin in
    reasoned: int = 0  # tokens


class Constraint:
    """Follows an output through its `phases`, and masks it wherever the grammar holds.

    Copies of a matcher share its lexer, whose cache decides when it runs out of fuel, and then all of them
    fail. So `matcher` is this output's alone, and does just what it would in plain decoding. Drafts get their
    masks from `scout`, a separate matcher of the same grammar, whose failure costs only speed.
    """

    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher, scout: LLMatcher, phases: Phases) -> None:
        self._vocabulary, self._phases = vocabulary, phases
        self._answer = _Phase.ANSWER if phases.waits else _Phase.MATCHING
        self._longest = max(map(len, (phases.closing, *phases.triggers)))
        self._closing = [] if phases.budget is None else vocabulary.steps_through(phases.closing)[::-1]
        first = _Phase.REASONING if phases.is_reasoning else _Phase.START if phases.opening else self._answer
        self._first = _State(first, matcher), _State(first, scout)
        self.restart(())

    def restart(self, tokens: Sequence[int]) -> None:
        self._has_scout_failed = False
        self._move_to(*self._first)
        self.advance(tokens)

    def masks(self, drafts: Sequence[int], parents: Sequence[int]) -> dict[int, Mask]:
        self._mask_at(())
        if error := self._state.matcher.get_error():
            raise SpeccError(f"the schema could not be followed: {_cause(error)}; simplify it")
        paths: dict[int, _Path] = {0: ()}
        for row, token in enumerate(drafts, 1):
            if (path := paths.get(parents[row])) is not None and _allows(self._mask_at(path), token):
                paths[row] = (*path, token)
        found = {row: self._mask_at(path) for row, path in paths.items()}
        self._has_scout_failed = any(self._scout_at(path).matcher.is_error() for path in paths.values())
        return {row: mask for row, mask in found.items() if mask is not None}

    def allows(self, path: _Path, token: int) -> bool:
        if self._holds(state := self._scout_at(path)):
            return state.matcher.validate_tokens([token]) > 0
        return _allows(self._mask(state), token)

    def forced(self, path: _Path) -> tuple[int, float] | None:
        state = self._scout_at(path)
        if not self._holds(state) or not (text := state.matcher.compute_ff_bytes()):
            return None
        if tokens := state.matcher.compute_ff_tokens():
            return tokens[0], 1.0
        # The text's end is left open, since one token may hold both it and what follows.
        token = self._vocabulary.first_token_of(text)
        return (token, _USUAL_SPELLING) if token is not None and self.allows(path, token) else None

    def advance(self, tokens: Sequence[int]) -> int:
        count = 0
        for token in tokens[: 1 if self._has_scout_failed else None]:
            if not _allows(self._mask_at(()), token) or self._state.matcher.is_error():
                break
            self._move_to(self._after(self._state, token), self._after(self._scout_at(()), token))
            count += 1
        return count

    def _move_to(self, state: _State, scout: _State) -> None:
        self._state = state
        self._scouts: dict[_Path, _State] = {(): scout}
        self._masks: dict[_Path, Mask | None] = {}

    def _scout_at(self, path: _Path) -> _State:
        if path not in self._scouts:
            self._scouts[path] = self._after(self._scout_at(path[:-1]), path[-1])
        return self._scouts[path]

    def _mask_at(self, path: _Path) -> Mask | None:
        """Computed only when it is needed, so that a GPU can be at work by then."""
        if path not in self._masks:
            self._masks[path] = self._mask(self._scout_at(path) if path else self._state)
        return self._masks[path]

    def _after(self, state: _State, token: int) -> _State:
        matcher = state.matcher
        if self._holds(state):
            (matcher := matcher.deep_copy()).consume_token(token)
        if state.phase is _Phase.MATCHING:
            return _State(state.phase, matcher)
        after = self._reading(state.phase, matcher, state.tail + self._vocabulary.shown_bytes(token))
        return replace(after, reasoned=state.reasoned + 1) if state.phase is _Phase.REASONING else after

    def _reading(self, phase: _Phase, matcher: LLMatcher, text: bytes) -> _State:
        """A token may hold the end of a marker, and the start of what follows."""
        phases, bare = self._phases, text.lstrip()
        may_begin = len(text) - len(bare) <= MAX_SPACE
        if phase is _Phase.START:
            if may_begin and bare.startswith(phases.opening):
                return self._reading(_Phase.REASONING, matcher, bare.removeprefix(phases.opening))
            if may_begin and phases.opening.startswith(bare):
                return _State(phase, matcher, text)
            phase = self._answer
        if phase is _Phase.REASONING:
            _, found, after = text.partition(phases.closing)
            if not found:
                return _State(phase, matcher, text[-self._longest :])
            if not phases.waits:
                return _State(_Phase.MATCHING, self._fed(matcher, after.lstrip()))
            return self._reading(_Phase.ANSWER, matcher, after)
        if phase is _Phase.MATCHING:
            return _State(phase, matcher)
        if phase is _Phase.ANSWER and any(
            each.startswith(bare) and each != bare for each in phases.first_triggers
        ):
            return _State(phase, matcher, bare)
        calls = [bare] if phase is _Phase.ANSWER and bare.startswith(phases.first_triggers) else []
        for call in calls + [text[text.index(each) :] for each in phases.triggers if each in text]:
            if not (fed := self._fed(matcher, call)).is_error():
                return _State(_Phase.MATCHING, fed)
        return _State(_Phase.FREE, matcher, text[-self._longest :])

    def _fed(self, matcher: LLMatcher, text: bytes) -> LLMatcher:
        (matcher := matcher.deep_copy()).consume_tokens(self._vocabulary.tokens_of(text))
        return matcher

    def _holds(self, state: _State) -> bool:
        return state.phase is _Phase.MATCHING or (state.phase is _Phase.START and not self._phases.waits)

    def _mask(self, state: _State) -> Mask | None:
        if self._holds(state):
            return self._vocabulary.mask_of(state.matcher)
        if state.phase is not _Phase.REASONING:
            return None
        if (budget := self._phases.budget) is not None and state.reasoned >= budget:
            return self._vocabulary.only(next(x for said, x in self._closing if state.tail.endswith(said)))
        return self._vocabulary.all_but_ends


def _allows(mask: Mask | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)
