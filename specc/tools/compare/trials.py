"""One case: every variant answers the same prompts, in turns, several times."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.executors.cpu import NativeExecutor
from specc.runtime.result import Result
from specc.tools.compare.meter import Lap
from specc.tools.compare.options import Case, CompareOptions
from specc.tools.compare.variants import Loaded, Variant

_WARM_UP_TOKENS = 24


@dataclass
class Record:
    """One variant's."""

    repeats: list[list[Lap]] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # tokens a second, in each repeat
    waits: list[list[float]] = field(default_factory=list)  # for each request's first token, likewise
    results: list[Result] = field(default_factory=list)  # of the first repeat
    equals_plain: bool = True
    most_state_bytes: int = 0


class Trial:
    def __init__(
        self, variants: Sequence[Variant], prompts: list[list[int]], case: Case, options: CompareOptions
    ) -> None:
        self.variants, self.case, self._options = variants, case, options
        self._groups = _groups(prompts, case)
        self.prompts = [prompt for group in self._groups for prompt in group]
        context = variants[0].program.options.context
        if (needed := max(map(len, self.prompts)) + 2) > context:
            raise SpeccError(
                f"a prompt needs {needed} positions, and the model has {context}; lower --context"
            )
        self.records = {each: Record() for each in variants}
        self.plain_ids: dict[Loaded, list[list[list[int]]]] = {}  # by group
        self.bandwidths: list[float] = []
        self._chooser = random.Random(options.seed)

    def warm_up(self) -> None:
        for program in dict.fromkeys(each.program for each in self.variants):
            answers = (self.generate(program, group, draft_tokens=0) for group in self._groups)
            self.plain_ids[program] = [[each.token_ids for each in group] for group in answers]
        for variant in self.variants:
            self._turn(variant, 0, min(_WARM_UP_TOKENS, self._options.max_tokens))

    def repeat(self) -> None:
        for record in self.records.values():
            record.repeats.append([])
            record.waits.append([])
        for number in range(len(self._groups)):
            self._read_bandwidth()
            for variant in self._chooser.sample(self.variants, len(self.variants)):
                self._keep(variant, number, self._turn(variant, number, self._options.max_tokens))
        for record in self.records.values():
            record.rates.append(_rate(record.repeats[-1]))

    def generate(self, program: Loaded, prompts: list[list[int]], **changes: Any) -> list[Result]:
        options: dict[str, Any] = {
            "max_tokens": self._options.max_tokens,
            "temperature": self.case.temperature,
            "seed": self._options.seed,
            "tree": None if self._options.force_acceptance is None else False,  # only chains are forced
            "ignore_eos": self._options.random_weights or self.case.batch > 1,  # a batch stays full
        }
        return program.model.generate(prompts, **options | changes)

    def _turn(self, variant: Variant, number: int, max_tokens: int) -> list[Result]:
        program, meter, chance = variant.program, variant.program.meter, self._options.force_acceptance
        meter.laps, meter.most_state_bytes = [], 0
        if chance is not None:
            chooser = random.Random(number)
            meter.forced_confidence, meter.forced = (
                chance,
                {
                    tuple(prompt): [
                        token if chooser.random() < chance else int(not token) for token in answer
                    ]
                    for prompt, answer in zip(
                        self._groups[number], self.plain_ids[program][number], strict=True
                    )
                },
            )
        results = self.generate(
            program, self._groups[number], draft_tokens=variant.draft_tokens, max_tokens=max_tokens
        )
        meter.forced = {}
        return results

    def _keep(self, variant: Variant, number: int, results: list[Result]) -> None:
        record, meter = self.records[variant], variant.program.meter
        record.repeats[-1] += meter.laps
        record.waits[-1] += [each.stats.time_to_first_token for each in results]
        record.results += results if len(record.repeats) == 1 else []
        record.equals_plain &= [each.token_ids for each in results] == self.plain_ids[variant.program][number]
        record.most_state_bytes = max(record.most_state_bytes, meter.most_state_bytes)

    def _read_bandwidth(self) -> None:
        executors = (each.program.meter.own_executor for each in self.variants)
        if native := next((each for each in executors if isinstance(each, NativeExecutor)), None):
            self.bandwidths.append(native.bandwidth())


def _rate(laps: Sequence[Lap]) -> float:
    if not laps:
        raise SpeccError(
            "every answer ended at its first token, so there is nothing to time; give other prompts"
        )
    tokens = sum(len(each.committed) for lap in laps for outcomes in lap.outcomes for each in outcomes)
    return tokens / sum(lap.seconds for lap in laps)


def _groups(prompts: list[list[int]], case: Case) -> list[list[list[int]]]:
    """A prompt is cut, or lengthened with the ones before it, at its start. The last batch wraps round."""
    if case.context:
        text, ends = (
            [token for prompt in prompts for token in prompt],
            itertools.accumulate(map(len, prompts)),
        )
        prompts = [[text[i % len(text)] for i in range(end - case.context, end)] for end in ends]
    starts = range(0, len(prompts), case.batch)
    return [[prompts[(start + i) % len(prompts)] for i in range(case.batch)] for start in starts]
