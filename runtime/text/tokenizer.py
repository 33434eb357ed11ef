"""Text to ids and back."""

import copy
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from specc.runtime.errors import SpeccError

_LONG_TEXT = 1 << 16  # characters


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # A tokenizer.json often keeps the settings of its last training run.
        backend.no_truncation()
        backend.no_padding()
        self._backend, self._skips_special = backend, True
        self.shown_ids = set[int]()  # special, but given text by `showing`
        self._special_ids = {id_ for id_, token in self.added_tokens().items() if token.special}

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # the library raises nothing narrower
            raise SpeccError(f"cannot load {path}: {error}; upgrade tokenizers or compile again") from error

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpeccError(
                f"the prompt is not valid Unicode at character {error.start + 1}; give it as UTF-8"
            ) from None
        try:
            if len(text) > _LONG_TEXT:  # only this call lets other threads run
                return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            return self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # an unknown word, in a vocabulary with no token for those
            raise SpeccError(f"the tokenizer cannot encode the prompt: {error}") from error

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=self._skips_special)

    def showing(self, markers: Sequence[str]) -> "Tokenizer":
        """A copy in which the special tokens within these have text. Its `decode` skips nothing."""
        other, markup = copy.copy(self), "\0".join(markers)
        shown = {id_ for id_, token in self.added_tokens().items() if token.content in markup}
        other._special_ids, other._skips_special = self._special_ids - shown, False
        other.shown_ids = self._special_ids & shown
        return other

    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return self._backend.get_added_tokens_decoder()

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def spellings(self, ids: Sequence[int]) -> list[str]:
        return [token for id_ in ids if (token := self._backend.id_to_token(id_))]

    @property
    def size(self) -> int:
        return max(self._backend.get_vocab_size(), max(self.added_tokens(), default=0) + 1)

    def to_json(self) -> str:
        return self._backend.to_str()

    def has_text(self, token_id: int) -> bool:
        """False for special tokens, and for the rows that pad a model's vocabulary."""
        return token_id not in self._special_ids and self._backend.id_to_token(token_id) is not None
