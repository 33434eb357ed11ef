"""What a run is asked for. None leaves the choice to the target's sizes or to the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from specc.api import MAX_THREADS
from specc.runtime.errors import SpeccError
from specc.runtime.options import whole_number
from specc.tools.prompts import PromptEntry, prompt_files, read_prompts

KINDS = ("dflash", "dspark", "peagle", "eagle3")
DEFAULT_MINUTES = 60.0
_CHOICES = {
    "kind": KINDS,
    "device": ("cpu", "cuda"),
    "writer": ("specc", "transformers"),
    "start": ("copying", "random"),
    "loss": ("kl", "ce", "mixed", "tv"),
    "position_weights": ("decay", "survival"),
    "optimizer": ("muon", "adamw"),
}
_WHOLE_RANGES = {
    "steps": (1, 10**9),
    "invent": (0, 10**7),
    "answer_tokens": (2, 32768),
    "max_length": (4, 32768),
    "held_out": (1, 4096),
    "layers": (1, 64),
    "width": (1, 1 << 17),
    "block": (2, 63),
    "vocabulary": (2, 1 << 24),
    "markov_rank": (1, 4096),
    "window": (1, 1 << 24),
    "anchors": (1, 4096),
    "batch": (1, 1 << 20),
    "threads": (1, MAX_THREADS),
    "seed": (0, 2**32 - 1),
}
_REAL_RANGES = {
    "minutes": (1e-3, 1e6),
    "temperature": (0.0, 10.0),
    "learning_rate": (1e-9, 1.0),
    "cache_gb": (0.0, 1e6),
}
_SHAPE = ("layers", "width", "block", "vocabulary", "markov_rank", "window", "taps", "start")
STEP_OPTIONS = (
    "kind",
    "init",
    *_SHAPE,
    "loss",
    "position_weights",
    "optimizer",
    "learning_rate",
    "anchors",
    "batch",
)
# These may change when a run resumes. The prompts are compared by their content.
_FREE = ("minutes", "steps", "device", "threads", "writer", "cache_gb", "prompts", "trust_code", "slim")


@dataclass(frozen=True)
class TrainingOptions:
    kind: str | None = None
    init: str | None = None
    minutes: float | None = None
    steps: int | None = None
    device: str | None = None
    threads: int | None = None
    seed: int = 0
    tokenizer: str | None = None
    trust_code: bool = False

    prompts: Sequence[Path] = ()
    invent: int | None = None
    regenerate: bool = False
    writer: str = "specc"
    temperature: float = 0.7
    answer_tokens: int = 256
    max_length: int = 1280
    held_out: int = 48
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    layers: int | None = None
    width: int | None = None
    block: int | None = None
    vocabulary: int | None = None
    markov_rank: int | None = None
    window: int | None = None
    taps: Sequence[int] | None = None
    start: str | None = None
    slim: bool = False

    loss: str = "mixed"
    position_weights: str = "survival"
    optimizer: str = "muon"
    learning_rate: float | None = None
    anchors: int = 128
    batch: int | None = None
    cache_gb: float = 4.0

    def __post_init__(self) -> None:
        for name, value in ((name, value) for name, value in vars(self).items() if value is not None):
            if name in _CHOICES and value not in _CHOICES[name]:
                raise SpeccError(f"{flag(name)} must be one of {', '.join(_CHOICES[name])}, not {value!r}")
            if name in _WHOLE_RANGES:
                whole_number(flag(name), value, *_WHOLE_RANGES[name])
            low, high = _REAL_RANGES.get(name, (0, math.inf))
            if name in _REAL_RANGES and not low <= value <= high:
                raise SpeccError(f"{flag(name)} must be a number from {low:g} to {high:g}, not {value}")
            if self.init and name in _SHAPE:
                raise SpeccError(f"--init keeps the drafter's shape; leave {flag(name)} out")
        if not (self.kind or self.init):
            raise SpeccError(f"give --kind ({', '.join(KINDS)}), or --init and a drafter to adapt")
        if self.markov_rank and self.kind != "dspark":
            raise SpeccError("only dspark has a Markov head; leave --markov-rank out")
        if self.slim and (self.kind != "peagle" or self.init):
            raise SpeccError("only a new peagle can be stored without its embedding; leave --slim out")
        if self.invent == 0 and not self.prompts:
            raise SpeccError("there is nothing to train on; give --prompts, or leave --invent out")

    @property
    def seconds(self) -> float:
        """The time budget."""
        return 60 * (self.minutes or (math.inf if self.steps else DEFAULT_MINUTES))

    def read_prompts(self) -> list[PromptEntry]:
        return [entry for path in self.prompts for file in prompt_files(path) for entry in read_prompts(file)]

    def fixed(self) -> dict[str, Any]:
        """Those that a resumed run must share with the one it continues."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _FREE}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
