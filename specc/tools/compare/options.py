"""What a comparison is asked for."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from specc.compiler.settings import Settings
from specc.runtime.errors import SpeccError
from specc.runtime.options import real_number, whole_number

MAX_PROGRAMS, MAX_CASES, MAX_LENGTHS, MAX_REPEATS = 64, 64, 16, 1000
MAX_BATCH = 16  # sequences in a round
DEFAULT_LENGTH = 4


@dataclass(frozen=True)
class Case:
    batch: int
    context: int | None  # the length of every prompt, or None for their own
    temperature: float

    @property
    def name(self) -> str:
        length = f"prompts of {self.context} tokens" if self.context else "prompts as given"
        return f"Batch of {self.batch}, {length}, temperature {self.temperature:g}"


@dataclass(frozen=True)
class CompareOptions:
    """Each sequence is an axis of the comparison. None leaves a choice to the models."""

    drafters: Sequence[str] = ("ngram",)
    fusions: Sequence[str] | None = None
    draft_tokens: Sequence[int | str] | None = None
    weights: Sequence[str | None] = (None,)
    backends: Sequence[str | None] = (None,)
    without: Sequence[str] = ()
    batches: Sequence[int] = (1,)
    contexts: Sequence[int | None] = (None,)
    temperatures: Sequence[float] = (0.0,)

    device: str = "cpu"
    max_tokens: int = 96
    repeats: int = 5
    budget: float = 60.0  # seconds for further repeats
    seed: int = 0
    threads: int | None = None
    random_weights: bool = False
    force_acceptance: float | None = None
    tokenizer: str | None = None
    trust_code: bool = False

    def __post_init__(self) -> None:
        whole_number("--max-tokens", self.max_tokens, 2, 1 << 20)
        whole_number("--repeats", self.repeats, 2, MAX_REPEATS)
        real_number("--budget", self.budget, 0, 1e6)
        whole_number("--seed", self.seed, 0, 2**32 - 1)
        for batch in self.batches:
            whole_number("--batch", batch, 1, MAX_BATCH)
        for context in self.contexts:
            whole_number("--context", 1 if context is None else context, 1, 1 << 20)
        for length in self.draft_tokens or ():
            whole_number("--draft-tokens, unless it is auto,", 1 if length == "auto" else length, 1, 63)
        if not all(0 <= each <= 1000 for each in self.temperatures):
            raise SpeccError("--temperature must be from 0 to 1000")
        if not 0 <= (self.force_acceptance or 0) <= 1:
            raise SpeccError("--force-acceptance must be a chance from 0 to 1")
        if self.force_acceptance is not None and "looped" in (self.fusions or ()):
            raise SpeccError("the host forces acceptance, and looped rounds never visit it; leave looped out")
        if len(self.batches) * len(self.contexts) * len(self.temperatures) > MAX_CASES:
            raise SpeccError(f"--batch, --context and --temperature make over {MAX_CASES} cases; give fewer")
        if len(self.draft_tokens or ()) > MAX_LENGTHS:
            raise SpeccError(f"give at most {MAX_LENGTHS} values of --draft-tokens")
        for weights in self.weights:
            for backend in self.backends:
                self.settings(weights, backend)

    def settings(self, weights: str | None, backend: str | None) -> list[Settings]:
        """For each strategy."""
        return [
            Settings(device=self.device, backend=backend, fusion=each, weights=weights)
            for each in self.strategies
        ]

    @property
    def strategies(self) -> Sequence[str]:
        return self.fusions or ("fused", "separate", "looped")[: 2 + (self.force_acceptance is None)]

    @property
    def cases(self) -> list[Case]:
        return [Case(*each) for each in itertools.product(self.batches, self.contexts, self.temperatures)]

    @property
    def caveats(self) -> list[str]:
        caveats = ["Random weights: the text is noise, and only the costs are real."] * self.random_weights
        if (chance := self.force_acceptance) is not None:
            caveats.append(f"Forced acceptance: each draft is made right with chance {chance}.")
        return caveats
