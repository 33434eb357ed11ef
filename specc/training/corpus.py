"""Prompts and their answers. The target writes what is missing, a chunk at a time, and each is saved."""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from specc.runtime.errors import SpeccError
from specc.tools.prompts import PromptEntry
from specc.training.invention import invent
from specc.training.options import TrainingOptions
from specc.training.ranks import Ranks
from specc.training.text import Text
from specc.training.writers import Writer, WritingJob

INVENTED_BY_DEFAULT = 20_000
_TOO_FEW = (
    "training needs two different prompts whose answers have two tokens or more; "
    "give more --prompts, or add --invent 1000"
)
_SHORTEST_ANSWER = 2  # an anchor, and a token to draft


@dataclass(frozen=True)
class Sample:
    tokens: NDArray[np.int32]
    start: int  # of the answer
    is_held_out: bool = False

    @property
    def anchors(self) -> int:
        """Every token of the answer but the last can be one."""
        return len(self.tokens) - self.start - 1

    def line(self) -> str:
        """As a prompt file has it, so that another run can train on the same answers."""
        ids = self.tokens.tolist()
        record = {"ids": ids[: self.start], "answer": ids[self.start :], "held_out": self.is_held_out}
        return json.dumps(record, separators=(",", ":")) + "\n"

    @classmethod
    def of(cls, ids: list[int], answer: list[int], held_out: bool) -> "Sample":
        return cls(np.array(ids + answer, np.int32), len(ids), held_out)


@dataclass
class Corpus:
    samples: list[Sample] = field(default_factory=list)
    done: int = 0  # items of the plan, some of which gave no sample
    chunk_seconds: float = 0.0  # of the latest


class Plan:
    """The prompts in the order that they are answered. A run that is short of time takes the first ones."""

    def __init__(
        self, entries: Sequence[PromptEntry], text: Text, longest: int, options: TrainingOptions
    ) -> None:
        self._text, self._longest, self._options = text, longest, options
        encoded = [text.entry(entry) for entry in entries]
        given = [
            (prompt, [] if options.regenerate else answer[: longest - len(prompt)])
            for prompt, answer in encoded
            if self._fits(prompt)
        ]
        if entries and not given:
            raise SpeccError(
                f"{entries[0].origin}: no prompt leaves room for an answer in {longest} tokens; "
                "raise --max-length, or give shorter prompts"
            )
        if entries and not options.invent and len({tuple(prompt) for prompt, _ in given}) < 2:
            raise SpeccError(f"{entries[0].origin}: {_TOO_FEW}")
        self.too_long, self.answered = len(entries) - len(given), sum(bool(answer) for _, answer in given)
        digest = xxhash.xxh3_64()
        for prompt, answer in given:
            digest.update(np.array([*prompt, -1, *answer, -2], np.int32).tobytes())
        self.fingerprint = digest.hexdigest()
        invented = INVENTED_BY_DEFAULT * (not entries) if options.invent is None else options.invent
        self._items: list[tuple[list[int], list[int]] | None] = [*given, *[None] * invented]
        random.Random(options.seed).shuffle(self._items)
        self.held_out = min(options.held_out, max(len(self._items) // 5, 1))

    def __len__(self) -> int:
        return len(self._items)

    def samples(self, first: int, end: int, writer: Writer) -> list[Sample]:
        options, items = self._options, self._items[first:end]
        seed = (options.seed << 32) + first
        room = self._longest - min(options.answer_tokens, self._longest // 2)
        missing = items.count(None)
        invented = invent(missing, self._text, writer, room, seed) if missing else []
        pairs = {i: item or (invented.pop(), []) for i, item in enumerate(items, first)}
        pairs = {i: pair for i, pair in pairs.items() if self._fits(pair[0])}
        # Validation replays greedy decoding, so its answers are always the target's own greedy ones.
        jobs = {
            i: WritingJob(
                prompt,
                min(options.answer_tokens, self._longest - len(prompt)),
                options.temperature * (i % 2 and i >= self.held_out),
                is_answer=True,
            )
            for i, (prompt, answer) in pairs.items()
            if not answer or i < self.held_out
        }
        written = dict(zip(jobs, writer.write(list(jobs.values()), seed) if jobs else [], strict=True))
        samples = (
            Sample.of(prompt, written.get(i, answer), i < self.held_out)
            for i, (prompt, answer) in pairs.items()
        )
        return [each for each in samples if each.anchors > 0]

    def _fits(self, prompt: list[int]) -> bool:
        return len(prompt) + _SHORTEST_ANSWER <= self._longest


def extend(
    corpus: Corpus,
    plan: Plan,
    writer: Writer,
    ranks: Ranks,
    deadline: float,
    on_chunk: Callable[[list[Sample]], None],
) -> None:
    """Until the plan is done, or the deadline would pass during the next chunk."""

    def is_late() -> bool:
        return corpus.done > plan.held_out and time.monotonic() + corpus.chunk_seconds > deadline

    while corpus.done < len(plan) and not ranks.from_first(is_late):
        began, count = time.monotonic(), min(writer.chunk * ranks.count, len(plan) - corpus.done)
        first, end = (corpus.done + count * share // ranks.count for share in (ranks.rank, ranks.rank + 1))
        samples = [each for part in ranks.gather(plan.samples(first, end, writer)) for each in part]
        corpus.samples += samples
        corpus.done += count
        corpus.chunk_seconds = time.monotonic() - began
        on_chunk(samples)


def split(corpus: Corpus) -> tuple[list[Sample], list[Sample]]:
    """For training and for validation. No prompt is in both, and no sample twice in either."""
    distinct = {(each.tokens.tobytes(), each.start): each for each in reversed(corpus.samples)}.values()
    held_out = [each for each in distinct if each.is_held_out]
    taken = {each.tokens[: each.start].tobytes() for each in held_out}
    training = [each for each in distinct if each.tokens[: each.start].tobytes() not in taken]
    if not training or not held_out:
        raise SpeccError(_TOO_FEW)
    return training, held_out
