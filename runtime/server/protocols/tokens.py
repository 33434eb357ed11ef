"""The routes that generate nothing: vLLM's /tokenize and /detokenize, and Anthropic's count_tokens."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

from specc.runtime.options import parse_options
from specc.runtime.server.errors import ApiError
from specc.runtime.server.jobs import JobMaker
from specc.runtime.server.protocols.chat import Chat
from specc.runtime.server.protocols.messages import MessagesBody
from specc.runtime.server.schema import Body
from specc.runtime.text.prompt_encoder import PromptEncoder
from specc.runtime.text.tokenizer import Tokenizer

MAX_COUNTED_TOKENS = 1 << 18  # or the context, if that is longer


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[Any]


class TokenCounter:
    """It takes prompts that are too long for the context, since finding those is what clients ask for."""

    def __init__(self, encoder: PromptEncoder, tool_format: str | None) -> None:
        self._context, self._tool_format = encoder.limits.context, tool_format
        self._encoder = copy.copy(encoder)
        self._encoder.limits = replace(encoder.limits, context=max(MAX_COUNTED_TOKENS, self._context) + 1)
        self._encoder.too_long_advice = "are more than can be counted at once; send it in parts"

    def tokenize(self, body: TokenizeBody | Chat) -> dict[str, Any]:
        if isinstance(body, Chat):
            tokens = self._maker.prompt(body.query())
        else:
            if len(body.prompt) > MAX_COUNTED_TOKENS:  # this refuses a huge text from its start
                self._encoder.encode(body.prompt, parse_options({"raw": True}, self._encoder.limits))
            tokens = self._tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": self._context, "tokens": tokens}

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        return {"prompt": self._tokenizer.decode(self._encoder.checked(body.tokens, "tokens"))}

    def count(self, body: MessagesBody) -> dict[str, Any]:
        return {"input_tokens": len(self._maker.prompt(body.query()))}

    @cached_property
    def _maker(self) -> JobMaker:
        return JobMaker(self._encoder, self._tool_format)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if not self._encoder.tokenizer:
            raise ApiError("this artifact has no tokenizer; compile with --tokenizer")
        return self._encoder.tokenizer.showing(())
