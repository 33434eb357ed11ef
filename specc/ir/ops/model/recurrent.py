"""Ops on recurrent state, of which a sequence has one slot. `SlotField` describes their table.

A draft never enters the state. Its inputs go to the slot's log, and the sequence's next round begins by
replaying those that were accepted, with the same step as every other row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specc.ir.op import op
from specc.ir.recurrence import Recurrence, advanced, log_offsets, padded, recalled
from specc.ir.types import Type
from specc.runtime.artifact.tables import Row, SlotField


@dataclass(frozen=True)
class _Turn:
    """One sequence's part of a round."""

    source: int
    destination: int
    rows: range
    drafts: range  # the last of those
    accepted: list[int]  # entries of the source's log

    def loaded(self, state: Tensor) -> Tensor:
        return torch.zeros_like(state[0]) if self.source < 0 else state[self.source].clone()

    def replayed(self, log: Tensor, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        return (_entry(log[self.source], number, inputs) for number in self.accepted)

    def write_log(self, log: Tensor, inputs: Sequence[Tensor]) -> None:
        for number, row in enumerate(self.drafts):
            for part, given in zip(_entry(log[self.destination], number, inputs), inputs, strict=True):
                part.copy_(given[row])


def _turns(slot_table: Tensor) -> Iterator[_Turn]:
    for fields in slot_table.tolist():
        source, destination, first, kept, drafts, accepted = fields[: len(SlotField)]
        rows = range(first, first + kept + drafts)
        yield _Turn(source, destination, rows, rows[kept:], fields[len(SlotField) :][:accepted])


def _entry(log: Tensor, number: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    *starts, width = log_offsets(each.shape[1] for each in inputs)
    return [log[number * width + at :][: each.shape[1]] for at, each in zip(starts, inputs, strict=True)]


@op(lambda tail, log, x, *_: (x, tail, log), updates={1: 0, 2: 1})
def convolve(
    tail: Tensor, log: Tensor, x: Tensor, weights: Tensor, rows: Tensor, slot_table: Tensor, dilation: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For each column, a weighted sum over the row and every `dilation`th ancestor, oldest first.

    `tail` holds the last inputs of the sequence, as far back as the weights reach.
    """
    out, width, parents = torch.empty_like(x), x.shape[1], rows[:, Row.PARENT].tolist()
    for turn in _turns(slot_table):
        inputs = list(turn.loaded(tail).view(-1, padded(width))[:, :width])
        reach = len(inputs)
        histories = {-1: inputs + [each for (each,) in turn.replayed(log, [x])]}
        for row in turn.rows:
            histories[row] = [*histories[parents[row]][-reach:], x[row]]
            out[row] = (torch.stack(histories[row][::dilation]) * weights).sum(0)
        kept = torch.stack(histories[turn.drafts.start - 1][-reach:])
        tail[turn.destination].view(reach, -1)[:, :width] = kept
        turn.write_log(log, [x])
    return out, tail, log


def _scan_type(state: Type, log: Type, queries: Type, keys: Type, values: Type, *_: Any) -> tuple[Type, ...]:
    return values, state, log


@op(_scan_type, updates={1: 0, 2: 1})
def scan(
    state: Tensor,
    log: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    rates: Tensor | None,
    exponents: Tensor | None,
    rows: Tensor,
    slot_table: Tensor,
    spec: Recurrence,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row takes one step from its parent's state, as `advanced` defines it, and reads the result.

    `exponents` is a weight with a row for each key channel, as wide as the values.
    """
    by_head = None if exponents is None else exponents.unflatten(1, (spec.heads, -1)).transpose(0, 1)
    out, parents = torch.empty_like(values), rows[:, Row.PARENT].tolist()
    inputs = [each for each in (keys, values, decays, rates) if each is not None]

    def matrices(flat: Tensor) -> Tensor:
        return flat.view(spec.heads, spec.key_width, -1)[:, :, : spec.value_width]

    def step(before: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor | None = None) -> Tensor:
        key, value = key.view(spec.key_heads, -1), value.view(spec.heads, -1)
        return advanced(before, key, value, decay, rate, by_head)

    for turn in _turns(slot_table):
        kept, tentative = matrices(turn.loaded(state)), dict[int, Tensor]()
        for entry in turn.replayed(log, inputs):
            kept = step(kept, *entry)
        for row in turn.rows:
            after = step(tentative.get(parents[row], kept), *(each[row] for each in inputs))
            out[row] = recalled(after, queries[row].view(spec.key_heads, -1)).flatten()
            if row in turn.drafts:
                tentative[row] = after
            else:
                kept = after
        matrices(state[turn.destination])[:] = kept
        turn.write_log(log, inputs)
    return out, state, log


RECURRENT_OPS = (convolve, scan)  # each takes its state and then its log
