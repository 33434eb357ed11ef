"""The grammar of a whole answer: calls in the model's format, a constrained output, or either."""

import re
from collections.abc import Sequence
from dataclasses import replace

from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.text.argument_grammar import ArgumentGrammar, json_rule, without_limits
from specc.runtime.text.constraints import Function, OutputRule, ToolUse
from specc.runtime.text.grammar import Constraint, Phases, Vocabulary
from specc.runtime.text.lark import ANY_TEXT, Rules, one_of, quoted
from specc.runtime.text.markup import atoms, common_start, trigger_of
from specc.runtime.text.parsing import AnswerStart

_SPACE = r"/[ \n]{1,2}/?"
_HOLE = re.compile(r"\s|\{(id|n)\}")


class AnswerGrammar:
    """With optional calls and no rule for the output, the grammar waits until the model begins a call.

    With no tools either it waits for ever, and only the `budget` of reasoning holds.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        start: AnswerStart,
        use: ToolUse,
        rule: OutputRule | None,
        budget: int | None,
    ) -> None:
        self._budget = budget
        self._vocabulary, self._start, self._use = vocabulary, start, use
        self._rule = None if use.is_required else rule
        self._waits = bool(use.functions or not use.tools) and not (use.is_required or rule)
        self._may_reason = start.place == "open" and start.format.reasoning is not None

    def constraints(self, count: int) -> list[Constraint]:
        option = self._rule.option if self._rule else "tools" if self._use.tools else "thinking_token_budget"
        self._vocabulary.require_grammars(option)
        if self._rule and self._use.functions and (error := self._error_with(())):
            raise OptionError(f"{option} cannot be enforced: {error}", option)
        functions = self._enforceable(count + 1) if self._use.functions else ()
        try:
            scout, *matchers = self._vocabulary.matchers(self._lark(functions), count + 1)
        except SpeccError as error:
            raise OptionError(f"{option} cannot be enforced: {error}", option) from error
        return [Constraint(self._vocabulary, each, scout, self._phases()) for each in matchers]

    def _enforceable(self, count: int) -> Sequence[Function]:
        """Rather than refuse a request, tools that are not strict are held only to their types."""
        functions: Sequence[Function] = self._use.functions
        if not self._error_with(functions, count):
            return functions
        functions = [
            each if each.get("strict") else {**each, "parameters": without_limits(each.get("parameters"))}
            for each in functions
        ]
        if not (error := self._error_with(functions, count)):
            return functions
        while len(functions) > 1:
            halves = functions[: len(functions) // 2], functions[len(functions) // 2 :]
            errors = ((half, self._error_with(half, count)) for half in halves)
            if not (failed := next((each for each in errors if each[1]), None)):
                raise OptionError(f"the tools together cannot be enforced: {error}", "tools")
            functions, error = failed
        raise OptionError(
            f"the schema of the tool {functions[0]['name']} cannot be enforced: {error}", "tools"
        )

    def _error_with(self, functions: Sequence[Function], count: int = 1) -> str:
        try:
            return self._vocabulary.error_of(self._lark(functions), count)
        except SpeccError as error:
            return str(error)

    def _lark(self, functions: Sequence[Function]) -> str:
        rules, chat, place = Rules(self._vocabulary), self._start.format, self._start.place
        try:
            choices = [f"{_SPACE} {self._calls(rules, functions)}"] if functions else []
            if self._rule or not functions:
                opening = chat.content_opening if place != "content" else ""
                # A pattern's text may not begin with a space of the grammar's own, unless it is then dropped.
                has_space = (
                    opening or place == "reasoning" or (self._rule and self._rule.option == "json_schema")
                )
                content = f"{rules.markup(opening, is_exact=True)} {self._content(rules)}"
                content += f" ({rules.markup(chat.content_closing)})?" * bool(chat.content_closing)
                choices.append(f"{_SPACE if has_space else ''} {content}")
        except RecursionError:
            raise SpeccError("it is nested too deeply; flatten it") from None
        if not self._may_reason or self._waits:
            return rules.text(one_of(choices))
        # After the reasoning, the matcher goes on as if there had been only its opening.
        answer = rules.rule(one_of(choices))
        return rules.text(
            f"{answer} | {_SPACE} {rules.markup(self._start.reasoning.opening)} {_SPACE} {answer}"
        )

    def _content(self, rules: Rules) -> str:
        if self._rule is None:
            return self._without_calls(rules)
        if self._rule.option == "json_schema":
            return rules.rule(json_rule(self._rule.value))
        if self._rule.option == "regex":
            from llguidance import regex_to_lark

            return rules.terminal(f"/{regex_to_lark(self._rule.value, 'dw')}/")
        return rules.terminal(one_of(map(quoted, self._rule.value)))

    def _without_calls(self, rules: Rules) -> str:
        """Any text in which neither a call nor the reasoning starts."""
        starts = self._start.calls.starts
        banned = [f"{ANY_TEXT} {quoted(trigger_of(each))}" for each in starts if each.may_follow_text]
        first = [_HOLE.split(each.before_name)[0] for each in starts if not each.may_follow_text]
        if not self._start.format.content_opening:
            banned += [rf"/\s*/ {quoted(each)}" for each in first if each]
        return rules.terminal(ANY_TEXT + "".join(f" & ~({each} {ANY_TEXT})" for each in banned))

    def _calls(self, rules: Rules, functions: Sequence[Function]) -> str:
        form = self._start.calls
        arguments = {x["name"]: ArgumentGrammar(rules, x, form).arguments() for x in functions}

        def call(before: str, after: str) -> str:
            after = rules.markup(after)
            named = rules.rule(
                " | ".join(f"{quoted(name)} {after} {each}" for name, each in arguments.items())
            )
            return f"{rules.markup(before)} {named}"

        first = one_of(call(each.before_name, each.after_name) for each in form.starts)
        if form.between is not None and self._use.is_parallel:
            first += f" ({call(form.between, form.starts[0].after_name)})*"
        return f"{first} {rules.markup(form.end)}"

    def _phases(self) -> Phases:
        start, reasoning = self._start, self._start.reasoning
        opening = reasoning.opening if self._may_reason or (self._waits and start.place != "content") else ""
        markers = opening.encode(), reasoning.closing.encode()
        phases = Phases(start.place == "reasoning", *markers, self._waits, budget=self._budget)
        if not (self._waits and self._use.functions):
            return phases
        firsts = {
            self._commitment(each.before_name + function["name"] + each.after_name)
            for each in start.calls.starts
            for function in self._use.functions
            if not each.may_follow_text and start.place != "content"
        }
        triggers = {trigger_of(each) for each in start.calls.starts if each.may_follow_text}
        return replace(
            phases,
            first_triggers=tuple(sorted(map(str.encode, firsts))),
            triggers=tuple(sorted(map(str.encode, triggers))),
        )

    def _commitment(self, call: str) -> str:
        """The least of it that tells it from the other things that an answer may begin with."""
        rivals = self._start.format.content_opening, self._start.reasoning.opening
        shared = max((common_start(call, each) for each in rivals), key=len)
        # A bare word could begin an ordinary answer.
        rest = atoms(call.removeprefix(shared))
        return shared + "".join(rest[: 2 if not shared and rest[0][0].isalnum() else 1])
