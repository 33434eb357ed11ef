"""Measures a drafter on a few prompts. Its faults are otherwise silent, since the text stays right."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specc.drafters.protocol import FILL_IN, NEXT_TOKEN
from specc.runtime.artifact.manifest import ProbeReport
from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.runtime.result import Result

PROMPTS = (
    "Write a Python function that returns the n-th Fibonacci number.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Explain each step.",
    "Describe the water cycle in a few sentences.",
)
_TOKENS = 20
NEAR_ZERO = 0.15  # of first drafts accepted; working drafters are several times higher
_TELLING = 0.3


@dataclass(frozen=True)
class _Trial:
    """Counts of rounds. A round is left out at a position where the output ended before its answer."""

    judged: Counter[int]
    accepted: Counter[int]
    early: int  # the first draft was the token after next
    late: int  # the second draft was the next token

    def share(self, rounds: int) -> float:
        return rounds / max(self.judged[0], 1)

    @property
    def first(self) -> float:
        return self.share(self.accepted[0])


def probe(model: Model, trained_for: str | None) -> ProbeReport | None:
    """The manifest's `probe`, or None if the context has no room for one."""
    if (trial := _trial(model)) is None:
        return None
    return ProbeReport(
        prompts="text" if model.has_tokenizer else "random ids",
        rounds=trial.judged[0],
        acceptance=tuple(trial.accepted[place] / count for place, count in sorted(trial.judged.items())),
        warning=_diagnosis(model, trial, trained_for) if trial.first < NEAR_ZERO else None,
    )


def _trial(model: Model, **options: Any) -> _Trial | None:
    manifest, chooser = model.artifact.metadata, random.Random(0)
    prompts: list[Any] = list(PROMPTS)
    if not model.has_tokenizer:
        prompts = [[chooser.randrange(manifest.target.vocabulary) for _ in range(8)] for _ in prompts]
    drafts = manifest.options.max_draft_tokens
    try:
        trial = _count(model.generate(prompts, max_tokens=_TOKENS, draft_tokens=drafts, **options))
    except SpeccError:  # a prompt is too long, or the chat template rejects it
        return None
    return trial if trial.judged else None


def _count(results: Sequence[Result]) -> _Trial:
    judged, accepted, early, late = Counter[int](), Counter[int](), 0, 0
    for result in results:
        done = 1
        for each in result.stats.rounds:
            truth = result.token_ids[done:]
            judged.update(range(min(len(each.drafted), len(truth))))
            accepted.update(range(each.accepted))
            early += len(truth) > 1 and each.drafted[:1] == truth[1:2]
            late += each.drafted[1:2] == truth[:1]
            done += each.accepted + 1
    return _Trial(judged, accepted, early, late)


def _diagnosis(model: Model, trial: _Trial, trained_for: str | None) -> str:
    """Causes with evidence come first."""
    manifest = model.artifact.metadata
    drafter, target = manifest.drafter, manifest.target.name
    basis = "" if model.has_tokenizer else " on random ids, since there is no tokenizer"
    finding = (
        f"only {trial.first:.0%} of first drafts were accepted{basis}, so the output is right but no faster."
    )
    if drafter.kind == "mtp":
        return f"{finding} The likely cause is a target that was trained further without its MTP head."
    causes: list[tuple[float, str]] = []
    if layout := drafter.slot_layout:
        other, shifted = (NEXT_TOKEN, trial.early) if layout == FILL_IN else (FILL_IN, trial.late)
        causes.append(
            (4 if trial.share(shifted) >= _TELLING else 0, f"the slot layout (--slot-layout {other})")
        )
    is_other = trained_for is not None and _base_name(trained_for) != _base_name(target)
    own = (
        f"compile {trained_for}, which its config names"
        if is_other
        else "compile the one that it was trained for"
    )
    causes.append((2 if is_other else 1, f"the wrong target ({own})"))
    if taps := drafter.taps:
        lower, higher = (",".join(str(max(tap + shift, 0)) for tap in taps) for shift in (-1, 1))
        causes.append(
            (1.5 if trained_for and not is_other else 0.5, f"the tap ids (--taps {lower} or {higher})")
        )
    causes.append(_template_cause(model))
    likeliest, *others = (cause for _, cause in sorted(causes, key=lambda each: -each[0]))
    return f"{finding} The likely cause is {likeliest}; otherwise {' or '.join(others)}."


def _template_cause(model: Model) -> tuple[float, str]:
    if not model.has_chat_template:
        return 0.2, "a missing chat template (--tokenizer)"
    for options, flag in (
        (
            {"chat_template_kwargs": {"enable_thinking": False}},
            """--chat-template-kwargs '{"enable_thinking": false}'""",
        ),
        ({"raw": True}, "--raw"),
    ):
        is_different = model.encode(PROMPTS[0], **options) != model.encode(PROMPTS[0])
        if is_different and (trial := _trial(model, **options)) and trial.first >= _TELLING:
            return 3, f"the chat template (run with {flag}, which gets {trial.first:.0%})"
    return 0.2, "the chat template (--tokenizer, or run with --chat-template-kwargs)"


def _base_name(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
