"""An answer that is being written, and the iterators over its text."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Self

from specc.runtime.engine.generation import Generation
from specc.runtime.errors import SpeccError
from specc.runtime.result import Result
from specc.runtime.text.turns import Turn

_NO_RESULT = "the stream has no result yet; read it to the end first"


class Answer:
    def __init__(self, turn: Turn, generation: Generation) -> None:
        self._turn, self.generation = turn, generation
        self._result: Result | None = None

    @property
    def result(self) -> Result:
        if self.generation.result is None:
            raise SpeccError(_NO_RESULT)
        self._result = self._result or self._turn.parsed(self.generation)
        return self._result


class Stream:
    """An iterator over pieces of text. Closing it, or dropping it, cancels the request."""

    def __init__(self, answer: Answer, pieces: Generator[str, None, None]) -> None:
        self._answer, self._pieces = answer, pieces

    @property
    def result(self) -> Result:
        """The whole result, once the stream has been read to its end."""
        return self._answer.result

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


class AsyncStream:
    """As `Stream`, for `async for` and `async with`."""

    def __init__(
        self, prepare: Callable[[], Answer], read: Callable[[Generation], AsyncGenerator[str, None]]
    ) -> None:
        self._prepare, self._read, self._is_closed = prepare, read, False
        self._answer: Answer | None = None
        self._pieces: AsyncGenerator[str, None] | None = None

    @property
    def result(self) -> Result:
        """The whole result, once the stream has been read to its end."""
        if self._answer is None:
            raise SpeccError(_NO_RESULT)
        return self._answer.result

    async def aclose(self) -> None:
        self._is_closed = True
        if self._pieces:
            await self._pieces.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        if self._is_closed:
            raise StopAsyncIteration
        if self._pieces is None:
            self._answer = await asyncio.to_thread(self._prepare)  # a schema may take seconds
            self._pieces = self._read(self._answer.generation)
        return await anext(self._pieces)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
