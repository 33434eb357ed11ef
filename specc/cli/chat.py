"""The turns of `specc run`: one, or as many as standard input gives."""

import importlib
import sys
from contextlib import suppress
from typing import Any

from specc.cli.arguments import parse_ids
from specc.cli.piped import read_as_utf8
from specc.cli.terminal import note, write, write_json
from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.runtime.result import Result
from specc.runtime.text.prompt_encoder import Prompt, PromptTooLongError


class Conversation:
    """With a chat template each turn sees those before it. Without one, each stands alone."""

    def __init__(self, model: Model, options: dict[str, Any], *, system: str | None, as_json: bool) -> None:
        self._model = model
        self._options = options
        self._as_json = as_json
        self._remembers = model.has_chat_template and not options["raw"]
        if system is not None and not self._remembers:
            raise SpeccError("--system needs a chat template, and none is in use; put the text in the prompt")
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, Any]] = []
        # A bad option should fail before anyone types a turn.
        model.encode("." if options["tools"] else [0], **options)

    def answer(self, prompt: str | list[int]) -> None:
        if not (self._remembers and prompt and isinstance(prompt, str)):
            self._generate(prompt)
            return
        turn = {"role": "user", "content": prompt}
        history = self._fit(turn)
        if len(history) < len(self._history):
            note("The context is full, so the earliest turns are forgotten.")
        result = self._generate([*self._system, *history, turn])
        answer = {"role": "assistant", "content": result.content or "", "tool_calls": result.tool_calls}
        self._history = [*history, turn, answer]

    def converse(self) -> None:
        if sys.stdin is not None and sys.stdin.isatty():
            self._converse_on_terminal()
        else:
            self._converse_on_pipe()

    def _converse_on_terminal(self) -> None:
        with suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing and history
        note("Type a message. Ctrl-C stops an answer; Ctrl-D leaves.")
        while (line := _typed_line()) is not None:
            try:
                self._answer_line(line)
            except SpeccError as error:
                note(f"specc: error: {error}")
            except KeyboardInterrupt:
                note("Stopped; this turn is forgotten.")

    def _converse_on_pipe(self) -> None:
        read_as_utf8()
        answered = [self._answer_line(line) for line in sys.stdin or ()]
        if not any(answered):
            raise SpeccError("the prompt is empty; give one as an argument, with --ids, or on standard input")

    def _answer_line(self, line: str) -> bool:
        if line := line.strip():
            has_tokenizer = self._model.has_tokenizer
            self.answer(line if has_tokenizer else parse_ids(line, "without a tokenizer, each line"))
        return bool(line)

    def _fit(self, turn: dict[str, str]) -> list[dict[str, Any]]:
        """The latest exchanges that leave room for an answer."""
        context = self._model.artifact.metadata.options.context
        room = min(self._options["max_tokens"] or context, context // 4)
        for start in range(0, len(self._history), 2):
            with suppress(PromptTooLongError):
                ids = self._model.encode([*self._system, *self._history[start:], turn], **self._options)
                if len(ids) + room <= context:
                    return self._history[start:]
        self._model.encode([*self._system, turn], **self._options)  # a bad turn fails before any output
        return []

    def _generate(self, prompt: Prompt) -> Result:
        if self._as_json:
            result = self._model.generate(prompt, **self._options)
            write_json(result.to_json())
            return result
        with self._model.stream(prompt, **self._options) as stream:
            try:
                for piece in stream:
                    write(piece)
            finally:
                write("\n")
        note(_speed_line(stream.result))
        return stream.result


def _typed_line() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)  # input() would put it among the results
        return input()
    except EOFError:
        note("")
        return None


def _speed_line(result: Result) -> str:
    stats = result.stats
    parts = [f"{stats.generated_tokens} token{'' if stats.generated_tokens == 1 else 's'}"]
    if stats.generated_tokens > 1:
        parts += [f"{stats.tokens_per_second:.1f} tokens/s", f"{stats.tokens_per_round:.2f} a round"]
    parts.append(f"first after {stats.time_to_first_token:.2f} s")
    if result.seed is not None:
        parts.append(f"seed {result.seed}")
    if result.finish_reason == "length":
        parts.append("cut at the length limit")
    return f"[{', '.join(parts)}]"
