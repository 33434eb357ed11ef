"""From any form of prompt to token ids that the artifact can run."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from specc.runtime.artifact import Artifact
from specc.runtime.artifact.chat_format import CallFormat, ChatFormat
from specc.runtime.errors import SpeccError
from specc.runtime.options import Limits, Options, whole_number
from specc.runtime.text.chat_template import ChatTemplate, Message
from specc.runtime.text.control_tokens import ControlTokens
from specc.runtime.text.conversation import adapted
from specc.runtime.text.format_finder import find_format
from specc.runtime.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]

_PIECE = re.compile(r".{1,8192}(?=\s|\Z)|.{1,8192}", re.DOTALL)  # ends between words if it can
_TOKENS_A_CUT_MAY_ADD = 32


class PromptTooLongError(SpeccError):
    """Its own type, so that a chat can drop early turns and try again."""


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        limits: Limits,
        chat_format: ChatFormat | None = None,
    ) -> None:
        self._chat_format = chat_format
        self.tokenizer, self.template, self.limits = tokenizer, template, limits
        self._control_tokens = ControlTokens(tokenizer, template) if tokenizer and template else None
        self.too_long_advice = (
            f"leave no room in the context of {limits.context}; "
            "shorten it, or allow more with --context and --cache-gb"
        )

    @classmethod
    def of(cls, artifact: Artifact, longest_text: int) -> "PromptEncoder":
        manifest = artifact.metadata
        # Only files that the manifest vouches for; users may keep others in the folder.
        files = manifest.files
        tokenizer = template = None
        if "tokenizer.json" in files:
            tokenizer = Tokenizer.from_file(artifact.path / "tokenizer.json")
            if "chat_template.jinja" in files:
                source = (artifact.path / "chat_template.jinja").read_text(encoding="utf-8")
                template = ChatTemplate(source, manifest.special_tokens)
        limits = Limits(
            vocabulary=manifest.target.vocabulary,
            context=min(manifest.options.context, longest_text),
            max_draft_tokens=manifest.options.max_draft_tokens,
            max_tree_tokens=manifest.options.max_tree_tokens,
            end_ids=manifest.end_ids,
            has_tokenizer=tokenizer is not None,
        )
        return cls(tokenizer, template, limits, manifest.chat_format)

    @property
    def chat_format(self) -> ChatFormat:
        """Worked out on first use, if the artifact is too old to hold it."""
        if self._chat_format is None and self.tokenizer and self.template:
            self._chat_format = find_format(self.template, self.tokenizer.spellings(self.limits.end_ids))
        return self._chat_format or ChatFormat()

    def with_calls(self, calls: CallFormat) -> "PromptEncoder":
        other = copy.copy(self)
        other._chat_format = replace(self.chat_format, calls=calls)
        return other

    def encode(self, prompt: Any, options: Options) -> list[int]:
        ids = self._ids(_without_arrays(prompt), options)
        if not ids:
            raise SpeccError("the prompt is empty; give at least one token")
        if len(ids) >= self.limits.context:
            raise self._too_long(f"its {len(ids)} tokens")
        return self.checked(ids, "the prompt")

    def is_chat(self, prompt: Any, options: Options) -> bool:
        """Whether a valid prompt goes through the chat template."""
        if isinstance(prompt, str):
            return not (options.raw or self.template is None)
        return isinstance(prompt[0], Mapping)

    def checked(self, ids: Sequence[Any], where: str) -> list[int]:
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.limits.vocabulary:
            return list(ids)  # a training corpus has millions
        return [whole_number(f"a token id in {where}", id_, 0, self.limits.vocabulary - 1) for id_ in ids]

    def _ids(self, prompt: Any, options: Options) -> Sequence[Any]:
        if not _is_prompt(prompt):
            kind = type(prompt).__name__
            raise SpeccError(f"a prompt must be text, a list of token ids or a list of messages, not {kind}")
        if len(prompt) == 0:
            return []
        if not self.is_chat(prompt, options) and (options.tool_use.tools or options.continue_final_message):
            raise SpeccError(
                "tools and continue_final_message need a chat template; give messages, without raw"
            )
        if not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            return prompt
        if self.tokenizer is None:
            raise SpeccError(
                "this artifact has no tokenizer; give token ids (--ids) or compile with --tokenizer"
            )
        if isinstance(prompt, str):
            if not self.is_chat(prompt, options):
                if options.chat_template_kwargs:
                    raise SpeccError("chat_template_kwargs is set, but no chat template is in use; drop it")
                return self.tokenizer.encode(self._unless_huge(prompt), add_special_tokens=True)
            prompt = [{"role": "user", "content": prompt}]
        return self._chat_ids(prompt, options)

    def _unless_huge(self, text: str) -> str:
        """Counts a long text in pieces, so that refusing it costs no more than a text that fits."""
        assert self.tokenizer
        if len(text) > 4 * self.limits.context:
            at_least = 0
            for piece in _PIECE.finditer(text):
                valid = piece[0].encode(errors="replace").decode()
                at_least += (
                    len(self.tokenizer.encode(valid, add_special_tokens=False)) - _TOKENS_A_CUT_MAY_ADD
                )
                if at_least >= self.limits.context and piece.end() < len(text):
                    raise self._too_long(f"the first {piece.end()} of its {len(text)} characters")
        return text

    def _too_long(self, part: str) -> PromptTooLongError:
        return PromptTooLongError(f"the prompt is too long: {part} {self.too_long_advice}")

    def _chat_ids(self, messages: Sequence[Any], options: Options) -> list[int]:
        if not (self.tokenizer and self.template and self._control_tokens):
            raise SpeccError("this model has no chat template, so it cannot take messages; give plain text")
        if options.raw:
            raise SpeccError("chat messages need the chat template; drop raw or give plain text")
        for number, message in enumerate(messages, 1):
            if not _is_message(message):
                raise SpeccError(
                    f'message {number} must look like {{"role": "user", "content": "some text"}}'
                )
        # Templates ask whether a key is there, not whether it is None.
        messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        messages, variables = adapted(messages, options, self.chat_format)
        text = self._unless_huge(self.template.render(messages, variables))
        if not options.parse_special_tokens and (ids := self._control_tokens.encode(messages, variables)):
            return ids
        return self.tokenizer.encode(text, add_special_tokens=False)  # the template writes any BOS itself


def as_batch(prompt: Any) -> Sequence[Any] | None:
    """The prompts, if this is a list of them and not a single one."""
    prompt = _without_arrays(prompt)
    if (
        _is_prompt(prompt)
        and not isinstance(prompt, str)
        and prompt
        and _is_prompt(_without_arrays(prompt[0]))
    ):
        return prompt
    return None


def _is_prompt(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, bytes | bytearray)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    if message.get("content") is None:
        return message["role"] == "assistant" or bool(message.get("tool_calls"))
    return isinstance(message["content"], str | list)


def _without_arrays(value: Any) -> Any:
    """NumPy arrays and torch tensors become lists, without importing either."""
    return value.tolist() if hasattr(value, "tolist") else value
