"""A loaded artifact: prompts in, text out."""

from __future__ import annotations

import asyncio
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

from specc.runtime.artifact import Artifact
from specc.runtime.engine.generation import Generation
from specc.runtime.engine.request import Request
from specc.runtime.errors import SpeccError
from specc.runtime.options import Options, parse_options
from specc.runtime.result import Result
from specc.runtime.streams import Answer, AsyncStream, Stream
from specc.runtime.text.prompt_encoder import Prompt, PromptEncoder, as_batch
from specc.runtime.text.turns import TurnMaker

if TYPE_CHECKING:
    from specc.runtime.engine.engine import Engine


class Model:
    """Made by `specc.load` and `specc.compile`. Threads may share one; their requests share its rounds."""

    def __init__(
        self, artifact: Artifact, engine: Engine, on_close: Callable[[], None] | None = None
    ) -> None:
        resources = ExitStack()
        if on_close:
            resources.callback(on_close)
        resources.callback(engine.close)
        self._release = weakref.finalize(self, resources.close)
        self.artifact = artifact
        self._engine = engine
        self._encoder = PromptEncoder.of(artifact, engine.longest_text)
        self._locks: dict[int, threading.Lock] = {}
        self._makers: dict[int, TurnMaker] = {}
        self._live: dict[Request, Generation] = {}
        self._abandoned: deque[Generation] = deque()
        self._process, self._is_changing = os.getpid(), False

    @property
    def has_tokenizer(self) -> bool:
        return self._encoder.tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return self._encoder.template is not None

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `generate` would start from, after all the same checks."""
        return self._encoder.encode(prompt, parse_options(options, self._encoder.limits))

    # A str is also a sequence of str, which is the only overlap.
    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Result | list[Result]:
        """Continue text, token ids or chat messages. A list of prompts runs as one batch.

        Options: max_tokens, min_tokens, temperature, top_k, top_p, min_p, repetition_penalty,
        frequency_penalty, presence_penalty, logit_bias, seed, stop, stop_token_ids, ignore_eos, logprobs,
        top_logprobs, prompt_logprobs, draft_tokens, tree, raw, chat_template_kwargs, parse_special_tokens,
        continue_final_message, json_schema, regex, choices, tools, tool_choice and parallel_tool_calls.
        Decoding is greedy unless one of the four from temperature to min_p is given. In a batch,
        `per_prompt` is a list with a dict for each prompt, whose options replace the shared ones.
        """
        answers = self._prepare_all(prompt, options)
        self._run([each.generation for each in answers])
        return _results(prompt, answers)

    @overload
    async def agenerate(self, prompt: Prompt, **options: Any) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    async def agenerate(self, prompt: Sequence[Prompt], **options: Any) -> list[Result]: ...
    async def agenerate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Result | list[Result]:
        """As `generate`, on other threads. Calls share rounds, and cancelling one drops its requests."""
        answers = await asyncio.to_thread(self._prepare_all, prompt, options)
        generations = [each.generation for each in answers]
        try:
            await asyncio.to_thread(self._change, self._submit, generations)
            for generation in generations:
                while generation.result is None:
                    await asyncio.to_thread(self._advance, generation)
        finally:
            self._abandon(generations)
        return _results(prompt, answers)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate` on one prompt, yielding text as it comes: ids like `1,2,3` with no tokenizer."""
        answer = self._prepare_stream(prompt, options)
        return Stream(answer, self._pieces(answer.generation))

    def astream(self, prompt: Prompt, **options: Any) -> AsyncStream:
        """As `stream`, for `async for`. A bad prompt or option fails at the first piece."""
        return AsyncStream(partial(self._prepare_stream, prompt, options), self._async_pieces)

    @overload
    def score(self, text: str | Sequence[int]) -> list[float]: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Sequence[str | Sequence[int]]) -> list[list[float]]: ...
    def score(self, text: Any) -> list[float] | list[list[float]]:
        """A log-probability for each token after the first, with no chat template. A list runs as a batch."""
        results = self.generate(as_batch(text) or [text], max_tokens=0, prompt_logprobs=0, raw=True)
        scores = [[each.logprob for each in result.prompt_logprobs or ()] for result in results]
        return scores if as_batch(text) else scores[0]

    def close(self) -> None:
        """Free the weights and the cache. Calls still in progress fail with SpeccError."""
        with self._lock:
            self._live.clear()
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<specc.Model {self.artifact.metadata.target.name} at {self.artifact.path}>"

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise SpeccError(
            "a Model cannot be pickled or deep-copied; pass model.artifact.path, and call specc.load on it"
        )

    def _prepare_all(self, prompt: Any, options: dict[str, Any]) -> list[Answer]:
        per_prompt, batch = options.pop("per_prompt", None), as_batch(prompt)
        if per_prompt is not None and not (
            isinstance(per_prompt, Sequence)
            and batch is not None
            and len(per_prompt) == len(batch)
            and all(isinstance(each, Mapping) for each in per_prompt)
        ):
            raise SpeccError("per_prompt must be a list with a dict of options for each prompt of a batch")
        shared = parse_options(options, self._encoder.limits)
        if batch is None:
            return [self._prepare(prompt, shared)]
        answers = []
        for number, (each, own) in enumerate(zip(batch, per_prompt or repeat(None), strict=False), 1):
            try:
                parsed = parse_options({**options, **own}, self._encoder.limits) if own else shared
                answers.append(self._prepare(each, parsed))
            except SpeccError as error:
                raise SpeccError(f"prompt {number} of {len(batch)}: {error}") from error
        return answers

    def _prepare_stream(self, prompt: Any, options: dict[str, Any]) -> Answer:
        if as_batch(prompt) is not None:
            raise SpeccError("stream takes one prompt; give a list of prompts to generate")
        answer = self._prepare(prompt, parse_options(options, self._encoder.limits))
        answer.generation.is_streamed = True
        return answer

    def _prepare(self, prompt: Any, options: Options) -> Answer:
        self._require_open()
        # A forked child needs its own, since grammars are tried in a process that answers one parent.
        if (maker := self._makers.get(os.getpid())) is None:
            maker = self._makers.setdefault(os.getpid(), TurnMaker(self._encoder))
        turn = maker.turn(prompt, options)
        if options.tool_use.functions and maker.notice:
            warnings.warn(maker.notice, stacklevel=4)
        return Answer(turn, *turn.generations(hides_markup=True))

    def _run(self, generations: list[Generation]) -> None:
        try:
            self._change(self._submit, generations)
            for generation in generations:
                while generation.result is None:
                    self._advance(generation)
        finally:
            self._abandon(generations)

    async def _async_pieces(self, generation: Generation) -> AsyncGenerator[str, None]:
        try:
            await asyncio.to_thread(self._change, self._submit, [generation])
            taken = 0
            while generation.result is None or taken < len(generation.pieces):
                if taken < len(generation.pieces):
                    yield generation.pieces[taken]
                    taken += 1
                else:
                    await asyncio.to_thread(self._advance, generation)
        finally:
            self._abandon([generation])

    def _pieces(self, generation: Generation) -> Generator[str, None, None]:
        try:
            self._change(self._submit, [generation])
            taken = 0
            while generation.result is None or taken < len(generation.pieces):
                if taken < len(generation.pieces):
                    yield generation.pieces[taken]
                    taken += 1
                else:
                    self._advance(generation)
        finally:
            self._abandon([generation])

    def _advance(self, awaited: Generation) -> None:
        if awaited.request.error and awaited.request not in self._live and awaited.result is None:
            raise SpeccError(awaited.request.error)
        self._change(self._step, awaited)

    def _abandon(self, generations: list[Generation]) -> None:
        for generation in generations:
            generation.is_abandoned = True
        self._abandoned.extend(generations)
        # The garbage collector can close a stream on the very thread that holds the lock, so never
        # wait for a holder: it drops what is abandoned after its round.
        if not self._lock.locked():
            with suppress(SpeccError):  # the model is closed
                self._change(self._drop_abandoned)

    @property
    def _lock(self) -> threading.Lock:
        """Guards the engine and `_live`. A forked child needs its own, as the holder is not there."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _change(self, work: Callable[..., None], *arguments: Any) -> None:
        """Ctrl-C or a fork can cut work short at any line. The next caller sees that, and repairs it."""
        with self._lock:
            self._require_open()
            was_cut_short, self._is_changing = self._is_changing, True
            if self._process != os.getpid():  # the threads that called `generate` stayed in the parent
                self._abandoned.extend([each for each in self._live.values() if not each.is_streamed])
                self._process = os.getpid()
            if was_cut_short:
                self._resubmit()
            self._drop_abandoned()
            work(*arguments)
            self._drop_abandoned()
            self._is_changing = False

    def _submit(self, generations: list[Generation]) -> None:
        for generation in generations:
            if generation.is_abandoned:  # by a task that was cancelled while this waited for the lock
                continue
            self._live[generation.request] = generation
            self._engine.submit(generation.request)  # which may first measure what rounds cost
            generation.start_clock()

    def _step(self, awaited: Generation) -> None:
        """One round for every caller's requests, unless another thread's round has ended the wait."""
        if awaited.request not in self._live:
            return
        for request in [block.request for block in self._engine.step()] + [awaited.request]:
            if generation := self._live.get(request):
                generation.catch_up()
                if generation.result or request.error:
                    self._drop(request)

    def _resubmit(self) -> None:
        self._engine.reset()
        self._drop_abandoned()
        for request, generation in list(self._live.items()):
            if generation.result is None:
                generation.rewind()
            if generation.result is None:
                self._engine.submit(request)
            else:
                del self._live[request]

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            self._drop(self._abandoned[0].request)
            self._abandoned.popleft()

    def _drop(self, request: Request) -> None:
        if request in self._live:
            self._engine.cancel(request)
            del self._live[request]

    def _require_open(self) -> None:
        if not self._release.alive:
            raise SpeccError("this model is closed; load it again")


def _results(prompt: Any, answers: list[Answer]) -> Result | list[Result]:
    return answers[0].result if as_batch(prompt) is None else [each.result for each in answers]
