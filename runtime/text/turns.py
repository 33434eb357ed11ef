"""From a prompt and its options to what answers it: ids, a grammar and a parser."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from specc.runtime.engine.generation import Generation
from specc.runtime.errors import OptionError
from specc.runtime.options import Options
from specc.runtime.result import RequestedCall, Result
from specc.runtime.text.answer_grammar import AnswerGrammar
from specc.runtime.text.constraints import ToolUse
from specc.runtime.text.grammar import Constraint, Vocabulary
from specc.runtime.text.markup import NAMED_FORMATS, markup_of
from specc.runtime.text.parsing import AnswerStart, Parser
from specc.runtime.text.prompt_encoder import PromptEncoder


class TurnMaker:
    """`tool_format` names a format of calls, to use in place of the one that was found."""

    def __init__(self, encoder: PromptEncoder, tool_format: str | None = None) -> None:
        self.encoder = encoder.with_calls(NAMED_FORMATS[tool_format]) if tool_format else encoder
        self.format = self.encoder.chat_format
        self.chat_tokenizer = encoder.tokenizer and encoder.tokenizer.showing(markup_of(self.format))
        self.vocabulary = Vocabulary(self.chat_tokenizer, encoder.limits)

    @property
    def notice(self) -> str | None:
        if self.encoder.template is None or self.format.calls:
            return None
        return (
            "The chat template shows no format for tool calls, so a request's tools are taught in its "
            "prompt, as <tool_call> JSON, which this model may not have been trained on."
        )

    def turn(self, prompt: Any, options: Options) -> "Turn":
        ids = self.encoder.encode(prompt, options)
        is_chat = self.encoder.is_chat(prompt, options)
        return Turn(self, ids, options, self._start(prompt, ids, options) if is_chat else None)

    def _start(self, prompt: Any, ids: Sequence[int], options: Options) -> AnswerStart:
        assert self.chat_tokenizer
        reasoning = (start := AnswerStart(self.format)).reasoning
        if options.continue_final_message:
            if options.output_rule or options.tool_use.is_required:
                raise OptionError(
                    "a message cannot be continued under a schema, a pattern or a forced call; drop one",
                    "continue_final_message",
                )
            text = prompt[-1].get("content")
            is_open = isinstance(text, str) and text.lstrip().startswith(reasoning.opening)
            return replace(
                start, place="reasoning" if is_open and reasoning.closing not in text else "content"
            )
        ending = self.chat_tokenizer.decode(
            ids[-len((reasoning.opening + reasoning.closing).encode()) - 4 :]
        ).rstrip()
        if ending.endswith(reasoning.opening):
            return replace(start, place="reasoning")
        is_closed = ending.endswith(reasoning.closing) and not reasoning.is_channel
        return replace(start, place="answer") if is_closed else start


@dataclass(frozen=True)
class Turn:
    maker: TurnMaker
    prompt: list[int]
    options: Options
    chat: AnswerStart | None  # None if the output continues plain text

    def parser(self) -> Parser:
        return Parser(self.chat or _PLAIN, self.options.tool_use.functions)

    def generations(self, count: int = 1, hides_markup: bool = False) -> list[Generation]:
        maker, generations = self.maker, []
        tokenizer = maker.chat_tokenizer if self.chat else maker.encoder.tokenizer
        hidden = tokenizer.shown_ids if tokenizer and hides_markup else ()
        for choice, grammar in enumerate(self._constraints(count)):
            request = self.options.request(self.prompt, maker.encoder.limits.context)
            request.sampling, request.grammar = replace(request.sampling, choice=choice), grammar
            generations.append(Generation(request, tokenizer, self.options, self.chat, hidden))
        return generations

    def parsed(self, generation: Generation) -> Result:
        """Its result, with the text taken apart."""
        result, text = generation.result, generation.with_markup.getvalue()
        assert result
        if not (self.chat and text):
            return replace(result, content=result.text)
        texts, calls = {"content": list[str](), "reasoning": list[str]()}, list[RequestedCall]()
        for kind, value in self.parser().push(text, is_last=True):
            if kind == "call":
                calls.append(RequestedCall(id=value.id, name=value.name, arguments=None))
            elif kind == "arguments":
                with suppress(ValueError, RecursionError):
                    calls[-1]["arguments"] = json.loads(value)
            else:
                texts[kind].append(value)
        content, reasoning = map("".join, texts.values())
        return replace(result, content=content, reasoning=reasoning or None, tool_calls=calls)

    def _constraints(self, count: int) -> Sequence[Constraint | None]:
        use, rule, vocabulary = self.options.tool_use, self.options.output_rule, self.maker.vocabulary
        # With tool_choice none, a grammar keeps the model from starting a call that nobody would read.
        bans_calls, budget = use.tools and self.options.end_ids and vocabulary.has_grammars, self._budget()
        if not (use.functions or rule or bans_calls):
            if budget is None:
                return [None] * count
            use = ToolUse()
        return AnswerGrammar(vocabulary, self.chat or _PLAIN, use, rule, budget).constraints(count)

    def _budget(self) -> int | None:
        """None if the reasoning cannot reach it."""
        budget = self.options.thinking_token_budget
        if budget is not None and not self.chat:
            raise OptionError(
                "thinking_token_budget needs a chat template; give messages, without raw",
                "thinking_token_budget",
            )
        may_reason = self.chat and self.chat.place in ("open", "reasoning")
        return budget if may_reason and budget is not None and budget < self.options.max_tokens else None


_PLAIN = AnswerStart(place="content")
