"""Samples into batches, and the target's states for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specc.training.corpus import Sample
from specc.training.states import States, StateStore
from specc.training.teacher import Teacher

_LENGTH_BUCKET = 64
_TOKENS_AN_ANCHOR = 12  # bounds a batch of long prompts with short answers


@dataclass(frozen=True)
class Reading:
    """The target's pass over a batch. `finals` and `picks` have a row for each possible anchor, in order."""

    tokens: Tensor  # [B, T]
    taps: Tensor  # [B, T, taps * hidden]
    finals: Tensor  # what the head reads there
    picks: Tensor  # the greedy token after it


@dataclass(frozen=True)
class Anchors:
    positions: Tensor  # [B, A]
    rows: Tensor  # [B, A, K]: for each draft, the row of `finals` that decides it
    is_judged: Tensor  # [B, A, K]: false past the end of the text, and for padding
    every: Tensor  # where each row of `finals` lies in the flattened texts


def grouped(samples: Sequence[Sample], anchors: int, total: int) -> list[list[Sample]]:
    """Batches of like lengths, with about `total` anchors each if a sample gives at most `anchors`."""
    batches: list[list[Sample]] = []
    widest = 0
    for sample in sorted(samples, key=lambda each: (len(each.tokens) // _LENGTH_BUCKET, each.anchors)):
        width = max(min(sample.anchors, anchors), len(sample.tokens) // _TOKENS_AN_ANCHOR)
        if not batches or (len(batches[-1]) + 1) * max(widest, width) > total:
            batches.append([])
            widest = 0
        batches[-1].append(sample)
        widest = max(widest, width)
    return batches


def anchors_at(
    batch: Sequence[Sample], chosen: Sequence[Sequence[int]], drafts: int, device: torch.device
) -> Anchors:
    """`chosen` counts from the start of each answer."""
    counts = np.array([each.anchors for each in batch])[:, None]
    offsets = np.repeat(counts, max(map(len, chosen)), 1)  # padding lies past the end
    for row, each in zip(offsets, chosen, strict=True):
        row[: len(each)] = each
    ahead, first_rows = offsets[..., None] + np.arange(drafts), counts.cumsum(0) - counts
    parts = (
        offsets + np.array([[each.start] for each in batch]),
        first_rows[..., None] + np.minimum(ahead, counts[..., None] - 1),
        ahead < counts[..., None],
        _every_anchor(batch),
    )
    return Anchors(*(_sent(each, device) for each in parts))


class Readings:
    """From the `store` if there is one. Otherwise the first batches that fit stay in the device's memory."""

    def __init__(
        self, teacher: Teacher, taps: Sequence[int], budget_bytes: float, store: StateStore | None = None
    ) -> None:
        self._teacher, self._taps, self.bytes_left, self._store = teacher, taps, budget_bytes, store
        self._kept: dict[int, tuple[Sequence[Sample], Reading]] = {}

    def of(self, batch: Sequence[Sample]) -> Reading:
        if self._store:
            taps, finals, picks = zip(*(self._stored(self._store, each) for each in batch), strict=True)
            padded = pad_sequence(list(taps), batch_first=True)
            return Reading(self._tokens(batch), padded, torch.cat(finals), torch.cat(picks))
        if id(batch) in self._kept:
            return self._kept[id(batch)][1]
        reading = self._read(batch)
        if (size := sum(each.nbytes for each in vars(reading).values())) <= self.bytes_left:
            self._kept[id(batch)] = batch, reading
            self.bytes_left -= size
        return reading

    def _stored(self, store: StateStore, sample: Sample) -> States:
        if (states := store.get(sample.tokens, sample.start)) is None:
            reading = self._read([sample])  # alone, so that its bits do not depend on what is stored
            store.put(
                sample.tokens, sample.start, states := States(reading.taps[0], reading.finals, reading.picks)
            )
        return states

    def _read(self, batch: Sequence[Sample]) -> Reading:
        tokens = self._tokens(batch)
        taps, finals = self._teacher.read(tokens, self._taps)
        finals = finals.flatten(0, 1)[_sent(_every_anchor(batch), self._teacher.device)]
        return Reading(tokens, taps, finals, self._teacher.picks(finals))

    def _tokens(self, batch: Sequence[Sample]) -> Tensor:
        length = max(len(each.tokens) for each in batch)
        padded = np.stack([np.pad(each.tokens, (0, length - len(each.tokens))) for each in batch])
        return _sent(padded.astype(np.int64), self._teacher.device)


def _every_anchor(batch: Sequence[Sample]) -> np.ndarray:
    length = max(len(each.tokens) for each in batch)
    return np.concatenate([i * length + each.start + np.arange(each.anchors) for i, each in enumerate(batch)])


def _sent(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device, so that the host stays a step ahead."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
