"""A job's updates as a protocol's objects: one whole, or a stream of chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from specc.runtime.server.jobs import Job, Update
from specc.runtime.text.events import CallHead, Event


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Reply(ABC):
    LAST_EVENT = b""  # of a stream that ends well

    def __init__(self, job: Job, name: str) -> None:
        self.job, self.name, self.created = job, name, int(time.time())
        self.unfinished = len(job.prompts) * job.query.n
        self._tokens = [0] * self.unfinished

    @abstractmethod
    def chunks(self, update: Update) -> Iterator[dict[str, Any]]:
        """What a stream would say of it. It is called with no stream too, so that `whole` has seen all."""

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @property
    def output_tokens(self) -> int:
        return sum(self._tokens)

    def take_updates(self) -> Iterator[dict[str, Any]]:
        while self.job.updates:
            update = self.job.updates.popleft()
            self._tokens[update.choice] = update.tokens
            self.unfinished -= update.finish_reason is not None
            yield from self.chunks(update)

    def parsed(self, update: Update) -> list[Event]:
        """Call it once for each update of a chat."""
        return self.job.parsers[update.choice].push(update.text, is_last=update.finish_reason is not None)


@dataclass
class Section:
    """A run of reasoning or of content, or one call, whose text is its arguments."""

    index: int
    kind: str
    call: CallHead | None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class SectionsReply(Reply):
    """One answer as a list of sections, each of which is opened, grows and is closed before the next."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        self.sections: list[Section] = []
        self._blanks: list[Event] = []

    @abstractmethod
    def begun(self) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def opened(self, section: Section) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def grown(self, section: Section, text: str) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def closed(self, section: Section, is_cut: bool) -> Iterator[dict[str, Any]]: ...

    @abstractmethod
    def ended(self, is_cut: bool) -> Iterator[dict[str, Any]]: ...

    def chunks(self, update: Update) -> Iterator[dict[str, Any]]:
        sections, is_cut = self.sections, update.finish_reason == "length"
        if update.is_first:
            yield from self.begun()
        for kind, value in self._without_padding(update):
            if kind == "call" or not (kind == "arguments" or (sections and sections[-1].kind == kind)):
                if sections:
                    yield from self.closed(sections[-1], False)
                sections.append(Section(len(sections), kind, value if kind == "call" else None))
                yield from self.opened(sections[-1])
            if kind != "call":
                sections[-1].pieces.append(value)
                yield from self.grown(sections[-1], value)
        if update.finish_reason:
            if sections:
                yield from self.closed(sections[-1], is_cut or self.job.parsers[0].is_call_unfinished)
            yield from self.ended(is_cut)

    def _without_padding(self, update: Update) -> Iterator[Event]:
        """White space before or between calls is no section of its own."""
        for kind, value in self.parsed(update):
            if kind == "content" and value.isspace() and [x.kind for x in self.sections[-1:]] != [kind]:
                self._blanks.append((kind, value))
                continue
            yield from [*self._blanks, (kind, value)] if kind == "content" else [(kind, value)]
            self._blanks = []
        if update.finish_reason and not any(each.call for each in self.sections):
            yield from self._blanks
