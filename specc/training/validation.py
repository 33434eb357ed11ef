"""Acceptance on held-out greedy answers, counted over the very rounds that decoding would take."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specc.training.batches import Readings, anchors_at
from specc.training.corpus import Sample
from specc.training.student import Student

_BINS = 10


@dataclass(frozen=True)
class ValidationRound:
    judged: int  # drafts whose position lies within the answer
    accepted: int
    committed: int  # one more, unless the answer ended first
    confidences: list[float]  # up to the first rejection

    @classmethod
    def within(
        cls, left: int, drafts: int, accepted: int, confidences: Sequence[float] = ()
    ) -> "ValidationRound":
        """The part of a round that lies within the `left` tokens of its answer."""
        judged = min(drafts, left)
        reached = list(confidences[: min(accepted + 1, judged)])
        return cls(judged, min(accepted, left), min(accepted + 1, left), reached)


@torch.no_grad()
def replay(
    student: Student, readings: Readings, batch: Sequence[Sample], at_once: int
) -> list[ValidationRound]:
    reading, matches, confidences = readings.of(batch), [], []
    for first in range(0, max(each.anchors for each in batch), at_once):
        chosen = [range(first, min(first + at_once, each.anchors)) for each in batch]
        anchors = anchors_at(batch, chosen, student.drafts, reading.tokens.device)
        drafts, texts = student.propose(reading, anchors)
        is_right = student.ids[drafts.logits.argmax(-1)] == texts.tokens_from(1, student.drafts)
        matches.append((is_right & anchors.is_judged).cumprod(-1).sum(-1))
        confidences.append(is_right[..., :0].float() if drafts.confidences is None else drafts.confidences)
    rounds = []
    for sample, accepted, stated in zip(
        batch, torch.cat(matches, 1).tolist(), torch.cat(confidences, 1).tolist(), strict=True
    ):
        anchor = 0
        while anchor < sample.anchors:
            left = sample.anchors - anchor
            rounds.append(ValidationRound.within(left, student.drafts, accepted[anchor], stated[anchor]))
            anchor += rounds[-1].committed
    return rounds


def acceptance(rounds: Sequence[ValidationRound]) -> list[float]:
    """For each position, the share of rounds in which its draft, and so all before it, was accepted."""
    judged, accepted = np.array([(each.judged, each.accepted) for each in rounds]).T
    return [float((accepted > k).sum() / (judged > k).sum()) for k in range(judged.max())]


def tokens_per_round(rounds: Sequence[ValidationRound]) -> float:
    return sum(each.committed for each in rounds) / len(rounds)


@dataclass(frozen=True)
class ConfidenceFit:
    """`sigmoid(gain * logit + shift)` fits the outcomes best. Errors are mean gaps, in bins of confidence."""

    gain: float = 1.0
    shift: float = 0.0
    error_before: float | None = None
    error_after: float | None = None


def calibrate(rounds: Sequence[ValidationRound]) -> ConfidenceFit:
    pairs = [(stated, k < each.accepted) for each in rounds for k, stated in enumerate(each.confidences)]
    if not pairs:
        return ConfidenceFit()
    stated, outcomes = torch.tensor(pairs, dtype=torch.float64).T
    logits, change = stated.logit(1e-3), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    solver = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

    def fitted() -> Tensor:
        return logits * (1 + change[0]) + change[1]

    def misfit() -> Tensor:
        solver.zero_grad()
        # The prior keeps the fit finite when every draft had the same outcome.
        loss = (
            functional.binary_cross_entropy_with_logits(fitted(), outcomes, reduction="sum")
            + change.square().sum()
        )
        loss.backward()
        return loss

    solver.step(misfit)
    errors = (_error(each, outcomes) for each in (stated, fitted().detach().sigmoid()))
    return ConfidenceFit(1 + change.tolist()[0], change.tolist()[1], *errors)


def _error(stated: Tensor, outcomes: Tensor) -> float:
    return float(torch.bincount((stated * _BINS).long(), stated - outcomes).abs().sum() / len(stated))
