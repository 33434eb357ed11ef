"""Keeps what messages say apart from the control tokens that a chat template writes around them."""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from specc.runtime.errors import SpeccError
from specc.runtime.text.chat_template import ChatTemplate, Message
from specc.runtime.text.markup import MARKERS
from specc.runtime.text.stop_strings import partial_match
from specc.runtime.text.tokenizer import Tokenizer

_DATA_VARIABLES = ("tools", "functions", "documents")
# An earlier answer holds reasoning and calls as the model wrote them, and a system message may teach them.
_ROLES_WITH_MARKERS = ("assistant", "system")
_TAG = re.compile(r"<.+>|\[.+\]")


class ControlTokens:
    """The special tokens, and the added tags that the template writes: DeepSeek's turns are not special.

    A random mark goes into each one that a message spells, so after rendering the whole ones are the
    template's. Those are renamed, the marks go, and a tokenizer that knows only the new names encodes it.
    It encodes the prompt in one piece, so spaces beside control tokens are treated as they always are.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._aliases = {
            token.content: f"<{_random_mark()}>"
            for token in tokenizer.added_tokens().values()
            if token.special or (_TAG.fullmatch(token.content) and token.content in template.source)
        }
        self._any = re.compile(_any_of(self._aliases))
        self._starts = _first_characters(self._aliases.keys())
        self._starts_but_markers = _first_characters(self._aliases.keys() - MARKERS)

    def encode(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int] | None:
        """The prompt's ids, or None if no message spells a control token, so that it needs no care."""
        mark, data = _random_mark(), {name: variables[name] for name in _DATA_VARIABLES if name in variables}
        try:
            marked = [self._marked(each, mark, self._starts_in(each)) for each in messages]
            marked_data = self._marked(data, mark, self._starts)
            if (marked, marked_data) == (list(messages), data):
                return None
        except RecursionError:
            raise SpeccError("a message or a tool is nested too deeply; flatten it") from None
        text = self._template.render(marked, {**variables, **marked_data})
        text = self._any.sub(lambda found: self._aliases[found[0]], text).replace(mark, "")
        return self._renamed.encode(text, add_special_tokens=False)

    def _starts_in(self, message: Message) -> re.Pattern[str]:
        return self._starts_but_markers if message["role"] in _ROLES_WITH_MARKERS else self._starts

    def _marked(self, value: Any, mark: str, starts: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return starts.sub(lambda found: found[0] + mark, value) if self._any.search(value) else value
        if isinstance(value, list | tuple):
            return [self._marked(each, mark, starts) for each in value]
        if not isinstance(value, Mapping):
            return value
        marked = {self._marked(key, mark, starts): self._marked(x, mark, starts) for key, x in value.items()}
        if value.get("type") == "text" and self._is_unfinished(value.get("text")):
            marked["text"] += mark  # the next part could complete a control token
        return marked

    def _is_unfinished(self, text: Any) -> bool:
        return isinstance(text, str) and any(partial_match(text, each) < len(text) for each in self._aliases)

    # Made late, since it doubles the tokenizer's memory and few conversations need it.
    @cached_property
    def _renamed(self) -> Tokenizer:
        return _RenamedTokenizer(self._tokenizer, self._aliases)


class _RenamedTokenizer(Tokenizer):
    """Encodes an alias as the token that it stands for, and that token's own spelling as ordinary text."""

    def __init__(self, original: Tokenizer, aliases: Mapping[str, str]) -> None:
        description = json.loads(original.to_json())
        added, model = description["added_tokens"], description["model"]
        unknown = original.id_of(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        # A Unigram model can reach a control token through its vocabulary too.
        self._spellings = {
            x["id"]: x["content"] for x in added if x["content"] in aliases and x["id"] != unknown
        }
        for token in added:
            token["content"] = aliases.get(token["content"], token["content"])
        super().__init__(tokenizers.Tokenizer.from_str(json.dumps(description)))
        self._original_ids = {self.id_of(token["content"]): token["id"] for token in added}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids = []
        for id_ in super().encode(text, add_special_tokens=add_special_tokens):
            if id_ in self._original_ids or id_ not in self._spellings:
                ids.append(self._original_ids.get(id_, id_))
            else:
                ids += [x.id for letter in self._spellings[id_] for x in self._backend.model.tokenize(letter)]
        return ids


def _random_mark() -> str:
    """Digits, which no filter of a template changes."""
    return str(10**30 + secrets.randbelow(10**30))


def _first_characters(words: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"(?={_any_of(words)}).", re.DOTALL)


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a trie, so that a thousand words cost little more than one."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) if branches else '(?!)'})"
