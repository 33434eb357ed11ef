"""The steps of training. A step's batch and anchors follow from the seed and its number alone."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from specc.runtime.errors import SpeccError
from specc.training import validation
from specc.training.batches import Readings, anchors_at, grouped
from specc.training.corpus import Sample
from specc.training.optimizer import Optimizer
from specc.training.options import TrainingOptions
from specc.training.ranks import Ranks
from specc.training.student import Student

_REPORTS = 10  # in a run, and more if they would be further apart than this:
_REPORT_SECONDS = 600
_CHEAP_REPORT_SECONDS = 15  # dearer ones are spaced out, to take at most a tenth of the time
_VALIDATED_AT_ONCE = 96  # anchors of a text; each such pass reads the text again
# By default a step has this many anchors, or fewer if their logits would be too many.
_ANCHORS_A_STEP, _LOGITS_A_STEP = {"cpu": 256, "cuda": 2048}, {"cpu": 1 << 27, "cuda": 1 << 29}


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # of training, with validation and checkpoints
    anchors: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)


class Loop:
    def __init__(
        self,
        student: Student,
        readings: Readings,
        samples: tuple[Sequence[Sample], Sequence[Sample]],
        options: TrainingOptions,
        ranks: Ranks,
        saved: dict[str, Any] | None,
    ) -> None:
        self.student, self._options, self._ranks = student, options, ranks
        fitting = _LOGITS_A_STEP[ranks.device.type] // (student.drafts * len(student.ids))
        size = options.batch or max(min(_ANCHORS_A_STEP[ranks.device.type], fitting), 1)
        self._anchors = min(options.anchors, size)
        self._at_once = max(self._anchors, min(_VALIDATED_AT_ONCE, size))
        training, held_out = (
            grouped(samples[0], self._anchors, size),
            grouped(samples[1], self._at_once, size),
        )
        # A process keeps to its own batches, so that its cache is hit.
        self._training = training[ranks.rank :: ranks.count] or training
        self._held_out = held_out[ranks.rank :: ranks.count]
        self._readings = readings

        scale = 0.005 if options.init else 0.025 if student.starts_copying else 0.05
        rate = options.learning_rate or scale * student.drafter.sizes.hidden**-0.5
        self._optimizer = Optimizer(student.drafter, options.optimizer, rate, ranks.has_bfloat16)
        self.progress = Progress(**saved["progress"]) if saved else Progress()
        if saved:
            student.tap_scales.copy_(saved["tap_scales"])
            self._optimizer.load_state_dict(saved["optimizer"])
        elif not options.init:
            student.level_taps(self._readings.of(training[len(training) // 2]))
        self._model = DistributedDataParallel(student) if ranks.count > 1 else student

    def state(self) -> dict[str, Any]:
        return {
            "config": self.student.config,
            "tensors": self.student.drafter.state_dict(),
            "tap_scales": self.student.tap_scales,
            "optimizer": self._optimizer.state_dict(),
            "progress": asdict(self.progress),
        }

    def run(
        self, seconds: float, on_step: Callable[[float], None], on_report: Callable[[bool], None]
    ) -> None:
        """Until `seconds`, or the steps asked for, have been spent. It takes a first step in any case."""
        progress, losses, cost = self.progress, list[Tensor](), 0.0
        began = time.monotonic() - progress.seconds

        def spent_so_far() -> tuple[float, float]:
            elapsed = time.monotonic() - began
            return max(progress.step / (self._options.steps or np.inf), elapsed / seconds), elapsed

        spent, reported_at = self._ranks.from_first(spent_so_far)
        while spent < 1 or not progress.history:
            losses.append(self._step(min(spent, 1.0)))
            before, (spent, progress.seconds) = spent, self._ranks.from_first(spent_so_far)
            on_step(spent)
            waited, is_tenth = progress.seconds - reported_at, int(spent * _REPORTS) > int(before * _REPORTS)
            is_affordable = cost < _CHEAP_REPORT_SECONDS or waited > _REPORTS * cost
            if (is_tenth and is_affordable) or waited > _REPORT_SECONDS or spent >= 1:
                progress.history.append(self._report(float(torch.stack(losses).mean())))
                losses, reported_at = [], progress.seconds
                cost = self._ranks.from_first(spent_so_far)[1] - reported_at
                on_report(spent >= 1)

    def _step(self, spent: float) -> Tensor:
        options, ranks, step = self._options, self._ranks, self.progress.step
        epoch, place = divmod(step, len(self._training))
        batch = self._training[
            np.random.default_rng([options.seed, ranks.rank, epoch]).permutation(len(self._training))[place]
        ]
        chooser = np.random.default_rng([options.seed, ranks.rank, epoch, place + 1])
        chosen = [chooser.permutation(each.anchors)[: self._anchors].tolist() for each in batch]
        anchors = anchors_at(batch, chosen, self.student.drafts, ranks.device)
        loss = self._model(self._readings.of(batch), anchors, int(chooser.integers(2**63)))
        loss.backward()
        self._optimizer.step(step, spent)
        self.progress.step += 1
        self.progress.anchors += sum(ranks.gather(sum(map(len, chosen))))
        return loss.detach()

    def _report(self, loss: float) -> dict[str, Any]:
        if not np.isfinite(loss := float(np.mean(self._ranks.gather(loss)))):
            raise SpeccError("the loss is no longer a number; start over with a lower --learning-rate")
        own = [
            each
            for batch in self._held_out
            for each in validation.replay(self.student, self._readings, batch, self._at_once)
        ]
        rounds = [each for share in self._ranks.gather(own) for each in share]
        return {
            "step": self.progress.step,
            "seconds": self.progress.seconds,
            "anchors": self.progress.anchors,
            "loss": loss,
            "rounds": len(rounds),
            "tokens_per_round": validation.tokens_per_round(rounds),
            "acceptance": validation.acceptance(rounds),
            "calibration": asdict(validation.calibrate(rounds)),
        }
