"""A loaded artifact: prompts in, text out."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self, overload

from specc.runtime.artifact import Artifact
from specc.runtime.engine.generation import Generation
from specc.runtime.errors import SpeccError
from specc.runtime.options import Options, parse_options
from specc.runtime.result import Result
from specc.runtime.text.prompt_encoder import Prompt, PromptEncoder, as_batch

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
        self._lock = threading.Lock()  # guards the engine and `_live`
        self._live: list[Generation] = []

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
        frequency_penalty, presence_penalty, logit_bias, seed, stop, ignore_eos, logprobs, top_logprobs,
        draft_tokens, tree, raw and chat_template_kwargs. Decoding is greedy unless one of the four from
        temperature to min_p is given.
        """
        parsed = parse_options(options, self._encoder.limits)
        batch = as_batch(prompt)
        if batch is None:
            return self._run([self._prepare(prompt, parsed)])[0]
        generations = []
        for number, each in enumerate(batch, 1):
            try:
                generations.append(self._prepare(each, parsed))
            except SpeccError as error:
                raise SpeccError(f"prompt {number} of {len(batch)}: {error}") from error
        return self._run(generations)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """As `generate` on one prompt, yielding text as it comes: ids like `1,2,3` with no tokenizer."""
        if as_batch(prompt) is not None:
            raise SpeccError("stream takes one prompt; give a list of prompts to generate")
        generation = self._prepare(prompt, parse_options(options, self._encoder.limits))
        generation.is_streamed = True
        return Stream(generation, self._pieces(generation))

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

    def _prepare(self, prompt: Any, options: Options) -> Generation:
        self._require_open()
        request = options.request(self._encoder.encode(prompt, options), self._encoder.limits.context)
        return Generation(request, self._encoder.tokenizer, options)

    def _run(self, generations: list[Generation]) -> list[Result]:
        try:
            self._submit(generations)
            results = []
            for generation in generations:
                while generation.result is None:
                    self._advance(generation)
                results.append(generation.result)
            return results
        finally:
            self._abandon(generations)

    def _pieces(self, generation: Generation) -> Generator[str, None, None]:
        try:
            self._submit([generation])
            while generation.result is None or generation.unread:
                if generation.unread:
                    yield generation.unread.popleft()
                else:
                    self._advance(generation)
        finally:
            self._abandon([generation])

    def _submit(self, generations: list[Generation]) -> None:
        with self._lock:
            self._require_open()
            for generation in generations:
                self._engine.submit(generation.request)  # which may first measure what rounds cost
                generation.start_clock()
                self._live.append(generation)

    def _advance(self, awaited: Generation) -> None:
        """One round for every caller's requests, unless another thread's round has ended the wait."""
        with self._lock:
            if awaited.result is not None:
                return
            self._require_open()
            self._drop_ended()
            self._engine.step()
            for generation in self._live:
                generation.catch_up()
            self._drop_ended()

    def _abandon(self, generations: list[Generation]) -> None:
        for generation in generations:
            generation.abandoned = True
        # The garbage collector can close a stream on the very thread that holds the lock, so never
        # wait for it: a holder drops what is abandoned after its round.
        if self._lock.acquire(blocking=False):
            try:
                self._drop_ended()
            finally:
                self._lock.release()

    def _drop_ended(self) -> None:
        for generation in [each for each in self._live if each.result or each.abandoned]:
            self._live.remove(generation)
            self._engine.cancel(generation.request)

    def _require_open(self) -> None:
        if not self._release.alive:
            raise SpeccError("this model is closed; load it again")


class Stream:
    """An iterator over pieces of text. Closing it, or dropping it, cancels the request."""

    def __init__(self, generation: Generation, pieces: Generator[str, None, None]) -> None:
        self._generation = generation
        self._pieces = pieces

    @property
    def result(self) -> Result:
        """The whole result, once the stream has been read to its end."""
        if self._generation.result is None:
            raise SpeccError("the stream has no result yet; read it to the end first")
        return self._generation.result

    def close(self) -> None:
        self._pieces.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
