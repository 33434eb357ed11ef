"""The whole of `train`: read, write the answers, take the steps, publish."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from specc.compiler.threads import limited_threads
from specc.frontend.sources.load import load_source
from specc.frontend.sources.location import public_name
from specc.frontend.sources.source import Source
from specc.runtime.errors import SpeccError
from specc.runtime.version import __version__
from specc.tools.prompts import PromptEntry
from specc.training import designs
from specc.training.batches import Readings
from specc.training.compiled_teacher import CompiledTeacher
from specc.training.corpus import Corpus, Plan, Sample, extend, split
from specc.training.engine_writer import EngineWriter
from specc.training.folder import RunFolder
from specc.training.loop import Loop
from specc.training.options import TrainingOptions
from specc.training.publish import can_plot, publish
from specc.training.ranks import Ranks, joined
from specc.training.states import StateStore
from specc.training.student import Student
from specc.training.teacher import Teacher, TransformersTeacher, language_model_of
from specc.training.text import Text
from specc.training.writers import TransformersWriter

SUMMARY_VERSION = 1  # of training.json
_WRITING_SHARE = 1 / 3  # of a time budget
_LEAST_SECONDS_BETWEEN_SAVES = 60
# Not cuDNN's, which makes a new plan for every length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Reporter:
    line: Callable[[str], None] = lambda text: None
    bar: Callable[[str, float], None] = lambda label, fraction: None


def train(
    target: Any,
    output: Path,
    options: TrainingOptions,
    reporter: Reporter | None = None,
    entries: Sequence[PromptEntry] | None = None,
) -> dict[str, Any] | None:
    """Returns what `training.json` holds, in the first process of a run.

    `entries` are the options' prompts, if the caller has read them.
    """
    entries = options.read_prompts() if entries is None else entries
    with ExitStack() as stack:
        stack.enter_context(limited_threads(options.threads))
        ranks = stack.enter_context(joined(options.device))
        stack.enter_context(sdpa_kernel(_ATTENTION))
        stack.callback((folder := RunFolder(output)).release)
        reporter = reporter if reporter and ranks.is_first else Reporter()
        try:
            source = load_source(target, tokenizer=options.tokenizer, trust_code=options.trust_code)
            teacher = stack.enter_context(closing(teacher_for(source, ranks)))
            summary = _Run(teacher, entries, folder, options, ranks, reporter).train()
        except torch.OutOfMemoryError:
            raise SpeccError(
                "out of memory; lower --cache-gb, or start over with a lower --batch or --max-length"
            ) from None
    return summary if ranks.is_first else None


def teacher_for(source: Source, ranks: Ranks) -> Teacher:
    return (CompiledTeacher if language_model_of(source) is None else TransformersTeacher)(source, ranks)


class _Run:
    def __init__(
        self,
        teacher: Teacher,
        entries: Sequence[PromptEntry],
        folder: RunFolder,
        options: TrainingOptions,
        ranks: Ranks,
        reporter: Reporter,
    ) -> None:
        self._folder, self._options, self._ranks, self._reporter = folder, options, ranks, reporter
        self._teacher, source = teacher, teacher.source
        designs.check_shape(teacher, options)
        self._released = designs.released(teacher, options) if options.init else None
        self._longest = min(options.max_length, teacher.context or options.max_length)
        text = Text(source, teacher.vocabulary, options.chat_template_kwargs)
        self._plan = Plan(entries, text, self._longest, options)
        # Names, and never paths: these are published.
        named = {"init": options.init, "tokenizer": options.tokenizer}
        self._settings = options.fixed() | {key: name and public_name(name) for key, name in named.items()}
        identity = {"target": teacher.fingerprint(), "prompts": self._plan.fingerprint}
        self._record = ranks.from_first(lambda: folder.claim(identity | self._settings))

    def train(self) -> dict[str, Any]:
        options, ranks, teacher = self._options, self._ranks, self._teacher
        saved = ranks.from_first(self._folder.checkpoint)
        corpus = ranks.from_first(lambda: self._folder.corpus(self._record))
        store = self._store()
        if saved:
            self._reporter.line(f"Resuming at step {saved['progress']['step']:,}.")
        else:
            self._write_answers(corpus, store)
        training, held_out = split(corpus)
        counts = torch.from_numpy(designs.token_counts(training, teacher.vocabulary))
        student = Student(self._design(saved, training), teacher, options, counts, ranks.has_bfloat16)
        readings = Readings(teacher, student.taps, options.cache_gb * 1e9, store)
        loop = Loop(student, readings, (training, held_out), options, ranks, saved)
        summary = self._summary(student, training, held_out)
        summary["history"] = loop.progress.history
        self._reporter.line(
            f"Training {summary['parameters'] / 1e6:.1f} million parameters on "
            f"{summary['corpus']['answer_tokens']:,} tokens of answers, on {summary['hardware']}."
        )
        if not can_plot():
            self._reporter.line("For a plot of the run, install matplotlib.")

        def publish_drafter() -> None:
            fit = loop.progress.history[-1]["calibration"]
            publish(self._folder, student.finished((fit["gain"], fit["shift"])), summary)

        saved_at = time.monotonic()

        def save(is_last: bool) -> None:
            nonlocal saved_at
            if is_last or time.monotonic() > saved_at + _LEAST_SECONDS_BETWEEN_SAVES:
                self._folder.save_checkpoint(loop.state())
                publish_drafter()
                saved_at = time.monotonic()
            self._reporter.line(_progress_line(loop.progress.history[-1]))

        if saved:  # the kill may have come between a checkpoint and its drafter
            ranks.from_first(publish_drafter)
        seconds = max(options.seconds - self._record["seconds"], options.seconds * _WRITING_SHARE)
        loop.run(
            seconds,
            lambda spent: self._reporter.bar("Training", spent),
            lambda is_last: ranks.from_first(lambda: save(is_last)),
        )
        return summary

    def _store(self) -> StateStore | None:
        """A GPU reads a text sooner than a disk would, and only the first process has the folder."""
        teacher, options = self._teacher, self._options
        if teacher.device.type != "cpu" or self._ranks.count > 1:
            return None
        taps = (
            self._released.choose_taps(teacher.layers)
            if self._released
            else designs.taps_of(teacher, options)
        )
        return StateStore(self._folder.states, teacher.fingerprint(), taps, options.cache_gb * 1e9)

    def _design(self, saved: dict[str, Any] | None, training: Sequence[Sample]) -> designs.Design:
        if saved:
            return designs.Design(saved["config"], saved["tensors"])
        drafter = self._released or designs.fresh(self._teacher, training, self._options)
        return designs.design_of(drafter, self._teacher)

    def _write_answers(self, corpus: Corpus, store: StateStore | None) -> None:
        options, plan, record, reporter = self._options, self._plan, self._record, self._reporter
        if plan.too_long:
            reporter.line(f"Prompts left out, as too long for {self._longest} tokens: {plan.too_long:,}.")
        if plan.answered:
            reporter.line(
                f"Prompts with answers: {plan.answered:,}. Unless the target wrote them, add --regenerate."
            )
        began, budget = time.monotonic() - record["seconds"], options.seconds * _WRITING_SHARE

        def spent() -> float:
            return max(record["done"] / len(plan), record["seconds"] / budget)

        def save(samples: list[Sample]) -> None:
            before = spent()
            record.update(
                done=corpus.done, seconds=time.monotonic() - began, chunk_seconds=corpus.chunk_seconds
            )
            self._ranks.from_first(lambda: self._folder.add_samples(record, samples))
            reporter.bar(f"Answered {corpus.done:,} prompts", spent())
            if int(5 * spent()) > int(5 * before):
                reporter.line(f"Answered {corpus.done:,} prompts at {_clock(record['seconds'])}.")

        reporter.line(f"The target is answering up to {len(plan):,} prompts.")
        reporter.bar("Writing answers", 0.0)
        writer = (
            EngineWriter(self._teacher, self._longest, store)
            if options.writer == "specc"
            else TransformersWriter(self._teacher, self._longest)
        )
        with closing(writer):
            extend(corpus, plan, writer, self._ranks, began + budget, save)

    def _summary(
        self, student: Student, training: Sequence[Sample], held_out: Sequence[Sample]
    ) -> dict[str, Any]:
        device, count = self._ranks.device, self._ranks.count
        threads = f"{torch.get_num_threads()} CPU thread{'s' * (torch.get_num_threads() > 1)}"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
        return {
            "format_version": SUMMARY_VERSION,
            "specc_version": __version__,
            "target": self._teacher.source.name,
            "init": self._settings["init"],
            "options": self._settings | {"minutes": self._options.minutes, "steps": self._options.steps},
            "hardware": name if count == 1 else f"{count} times {name}",
            "parameters": sum(each.numel() for each in student.parameters() if each.requires_grad),
            "corpus": {
                "samples": len(training),
                "answer_tokens": sum(each.anchors + 1 for each in training),
                "held_out": len(held_out),
                "seconds": self._record["seconds"],
            },
        }


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _progress_line(report: dict[str, Any]) -> str:
    shares = " ".join(f"{each:.0%}" for each in report["acceptance"])
    return (
        f"Step {report['step']:,} at {_clock(report['seconds'])}, loss {report['loss']:.3f}. Held out: "
        f"{report['tokens_per_round']:.2f} tokens a round; accepted {shares}"
    )
