"""The target's tokenizer and chat template, applied as `specc run` applies them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from specc.frontend.sources.source import Source
from specc.runtime.errors import SpeccError
from specc.runtime.options import Limits, parse_options
from specc.runtime.text.chat_template import ChatTemplate
from specc.runtime.text.prompt_encoder import Prompt, PromptEncoder
from specc.runtime.text.tokenizer import Tokenizer
from specc.tools.prompts import PromptEntry

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


class Text:
    def __init__(self, source: Source, vocabulary: int, variables: Mapping[str, Any]) -> None:
        self.tokenizer = self.template = None
        if assets := source.text:
            self._backend = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
            self.tokenizer = Tokenizer(self._backend)
            if assets.chat_template:
                self.template = ChatTemplate(assets.chat_template, assets.special_tokens)
        self.vocabulary, self.end_ids = vocabulary, source.end_ids
        limits = Limits(vocabulary, sys.maxsize, 0, 0, self.end_ids, assets is not None)
        self._encoder = PromptEncoder(self.tokenizer, self.template, limits)
        self._options = parse_options({"chat_template_kwargs": variables}, limits)

    def prompt(self, prompt: Prompt) -> list[int]:
        return self._encoder.encode(prompt, self._options)

    def requests(self, texts: Sequence[str]) -> list[list[int]]:
        """As `prompt` for a chat model, on every core."""
        encodings = self._backend.encode_batch_fast(list(map(self._chat, texts)), add_special_tokens=False)
        return [each.ids for each in encodings]

    def entry(self, entry: PromptEntry) -> tuple[list[int], list[int]]:
        """Its prompt, and its answer or else nothing."""
        try:
            if self.tokenizer is None and not isinstance(entry.prompt[0], int):
                raise SpeccError('the target has no tokenizer; give --tokenizer, or prompts as "ids"')
            return self.prompt(entry.prompt), self._answer(entry.answer or [])
        except SpeccError as error:
            raise SpeccError(f"{entry.origin}: {error}") from error

    def unfinished_turn(self, opening: str) -> list[int]:
        """A chat that stops in the middle of the user's first message."""
        return self._backend.encode(
            self._chat(_MARK).partition(_MARK)[0] + opening, add_special_tokens=False
        ).ids

    def _chat(self, request: str) -> str:
        assert self.template
        return self.template.render(
            [{"role": "user", "content": request}], self._options.chat_template_kwargs
        )

    def _answer(self, answer: str | list[int]) -> list[int]:
        if not isinstance(answer, str):
            return self._encoder.checked(answer, "the answer")
        if self.tokenizer is None:
            raise SpeccError("the target has no tokenizer; give --tokenizer, or the answer as a list of ids")
        return [*self.tokenizer.encode(answer, add_special_tokens=False), *self.end_ids[:1]]
