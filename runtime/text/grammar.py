"""Masks that hold an output to a grammar, at every row of a chain or a tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from specc.runtime.engine.request import Mask
from specc.runtime.errors import SpeccError
from specc.runtime.options import Limits
from specc.runtime.text.grammar_limits import GrammarTrials
from specc.runtime.text.tokenizer import Tokenizer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer | None, limits: Limits) -> None:
        self._tokenizer, self._limits, self._trials = tokenizer, limits, GrammarTrials()
        self.all_but_ends = np.packbits(
            ~np.isin(np.arange(limits.vocabulary), limits.end_ids), bitorder="little"
        )

    @cached_property
    def _guided(self) -> LLTokenizer | None:
        if self._tokenizer is None:
            return None
        try:
            size, ends = self._limits.vocabulary, list(self._limits.end_ids)
            return LLTokenizer(self._tokenizer.to_json(), n_vocab=size, eos_token=ends or None)
        except ValueError:  # it reads only tokenizers that work on bytes
            return None

    def bytes_of(self, token: int) -> bytes:
        if self._guided:
            return self._guided.decode_bytes([token]).removeprefix(
                b"\xff" * self._guided.is_special_token(token)
            )
        return (self._tokenizer.decode([token]) if self._tokenizer else str(token)).encode()

    def id_of(self, marker: str) -> int | None:
        return self._tokenizer.id_of(marker) if self._tokenizer else None

    def terminal(self, marker: str) -> str:
        """In Lark. Text never matches a special token."""
        is_special = (
            (token := self.id_of(marker)) is not None
            and self._guided
            and self._guided.is_special_token(token)
        )
        return f"<[{token}]>" if is_special else f'"{marker}"'

    def matchers(self, lark: str, param: str, count: int) -> list[LLMatcher]:
        """Each is compiled afresh, so they share nothing."""
        if not (self._guided and self._limits.end_ids):
            raise SpeccError(f"{param} needs a byte-level tokenizer and an end id; compile with them")
        matchers, error = list[LLMatcher](), self._trials.error_of(lark, count)
        while not error and len(matchers) < count:
            matchers.append(LLMatcher(self._guided, LLMatcher.grammar_from_lark(lark), log_level=0))
            matchers[-1].compute_bitmask()
            error = matchers[-1].get_error()
        if error:
            raise SpeccError(f"the schema in {param} cannot be enforced: {_cause(error)}")
        return matchers


def _cause(error: str) -> str:
    return error.strip().partition("\n")[0]


@dataclass(frozen=True)
class _State:
    awaited: tuple[bytes, ...]  # markers that must pass, in order, before the grammar starts
    matcher: LLMatcher
    may_open: bool = False
    tail: bytes = b""


class Constraint:
    """The output is free until it has written each `awaited` marker, and then follows the matcher.

    It cannot end before the `closing` marker, which is awaited too if the `opening` token comes first.

    Copies of a matcher share its lexer, whose cache decides when it runs out of fuel, and then all of them
    fail. So `matcher` is this output's alone, and does just what it would in plain decoding. Drafts get their
    masks from `scout`, a separate matcher of the same grammar, whose failure costs only speed.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        matcher: LLMatcher,
        scout: LLMatcher,
        awaited: Sequence[str],
        closing: str,
        opening: int | None,
    ) -> None:
        self._vocabulary, self._closing, self._opening = vocabulary, closing.encode(), opening
        self._state = _State(tuple(map(str.encode, awaited)), matcher, opening is not None)
        self._scout, self._has_scout_failed = replace(self._state, matcher=scout), False
        self._allowed = self._mask(self._state)

    def masks(self, drafts: Sequence[int], parents: Sequence[int]) -> dict[int, Mask]:
        if error := self._state.matcher.get_error():
            raise SpeccError(f"the schema could not be followed: {_cause(error)}; simplify it")
        states, masks = {0: self._scout}, {0: self._allowed}
        for row, token in enumerate(drafts, 1):
            if (parent := parents[row]) in states and _allows(masks[parent], token):
                states[row] = self._after(states[parent], token)
                masks[row] = self._mask(states[row])
        self._has_scout_failed = any(each.matcher.is_error() for each in states.values())
        return {row: each for row, each in masks.items() if each is not None}

    def advance(self, tokens: Sequence[int]) -> int:
        count = 0
        for token in tokens[: 1 if self._has_scout_failed else None]:
            if self._state.matcher.is_error() or not _allows(self._allowed, token):
                break
            self._state, self._scout = self._after(self._state, token), self._after(self._scout, token)
            self._allowed, count = self._mask(self._state), count + 1
        return count

    def _after(self, state: _State, token: int) -> _State:
        if state.may_open and token == self._opening:
            return _State((self._closing, *state.awaited), state.matcher)
        if not state.awaited:
            (matcher := state.matcher.deep_copy()).consume_token(token)
            return _State((), matcher)
        text, marker = state.tail + self._vocabulary.bytes_of(token), state.awaited[0]
        if marker in text:
            return _State(state.awaited[1:], state.matcher)
        return replace(state, may_open=False, tail=text[-len(marker) :])

    def _mask(self, state: _State) -> Mask | None:
        if state.awaited:
            return self._vocabulary.all_but_ends if state.awaited[0] == self._closing else None
        mask = np.frombuffer(state.matcher.compute_bitmask(), np.uint8)[: len(self._vocabulary.all_but_ends)]
        if state.may_open and self._opening is not None:
            mask = mask.copy()
            mask[self._opening // 8] |= 1 << self._opening % 8
        return mask


def _allows(mask: Mask | None, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)
