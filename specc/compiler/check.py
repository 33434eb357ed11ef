"""Compares compiled logits with the source model's, through prefill, decoding and verification."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specc.codegen.torch.executor import TorchExecutor
from specc.codegen.torch.lower import torch_plan
from specc.codegen.weights.file import WeightFile
from specc.frontend.exported import Evaluator, Exported
from specc.ir.errors import CompileError
from specc.ir.program import Program
from specc.ir.types import PAGE_SIZE
from specc.ir.weights import Weight
from specc.runtime.artifact.plan import TorchPlan
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block, Rounds
from specc.runtime.executors.memory import Memory

_CHUNKS = (13, 1, 16, 1, 4)  # the last crosses into a second page
_REFERENCE_CHUNKS = (13, 1, 21)  # each reads all the weights, and a definition has no tiles to cover
# On a row's error as a share of its logits' spread. Rounding to 16 bits alone moves logits by a few percent.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.3


class Check:
    def __init__(self, exported: Exported, context: int, vocabulary: int) -> None:
        self._name, chooser = exported.name, random.Random(0)
        self.tokens = [chooser.randrange(vocabulary) for _ in range(min(sum(_CHUNKS), context))]
        with torch.no_grad():
            (logits,) = Evaluator(exported, len(self.tokens), torch.tensor(self.tokens)).results()
        self._expected = logits.float().reshape(-1, vocabulary)
        if self._expected.isnan().any():
            raise CompileError(f"{self._name} itself gives logits that are not numbers; check its weights")

    def rewrite(self, program: Program) -> float:
        """Runs the ops' definitions on unrounded weights and caches. Returns the largest error in a logit."""
        return self._compare(
            self._logits(self._reference(program, Weight.values), _REFERENCE_CHUNKS),
            self._expected,
            EXACT_TOLERANCE,
            "a pass is at fault: --check-passes names it, and please report one of specc's own",
        )

    def logits_with(self, program: Program, read: Callable[[Weight], Tensor]) -> Tensor:
        """What the ops' definitions give on other values of the weights."""
        return self._logits(self._reference(program, read), [len(self.tokens)])

    def run(self, rounds: Rounds, tolerance: float, way_out: str, expected: Tensor | None = None) -> float:
        expected = self._expected if expected is None else expected
        return self._compare(self._logits(rounds, _CHUNKS), expected, tolerance, way_out)

    def _compare(self, found: Tensor, expected: Tensor, tolerance: float, way_out: str) -> float:
        counted = expected > -1e30  # a model may rule tokens out
        difference = torch.where(counted, found - expected, (found > -1e30).float())
        share = _spread(difference, counted) / _spread(expected, counted).clamp(min=1e-3)
        worst = difference.abs().max().item()
        # Rounding may send a row to other experts, so a few rows may stray.
        strays = 0 if tolerance == EXACT_TOLERANCE else len(share) // 4
        if share.isnan().any() or (share >= tolerance).sum() > strays:
            position = int((share < tolerance).logical_not().nonzero()[0])
            raise CompileError(
                f"the compiled logits differ from those of {self._name}, from position {position} on "
                f"and by up to {worst:.2g}; {way_out}"
            )
        return worst

    def _reference(self, program: Program, read: Callable[[Weight], Tensor]) -> Rounds:
        plan = _with_float32_state(torch_plan(program, WeightFile()))
        memory = Memory(plan, pages=-(-len(self.tokens) // PAGE_SIZE) + 1)
        weights = {name: read(weight) for name, weight in program.weights().items()}
        return Rounds(plan, memory, TorchExecutor(plan, memory, weights))

    def _logits(self, rounds: Rounds, chunks: Sequence[int]) -> Tensor:
        # With log-probabilities, since the logits of a plainly greedy row are not stored.
        request, pages = Request(self.tokens, max_tokens=1, top_logprobs=0), range(rounds.memory.pages)[:2]
        pages = pages[: rounds.memory.buffers["page_table"].shape[1]]
        parts, start = [], 0
        for size in chunks:
            if tokens := self.tokens[start : start + size]:
                rounds.run([Block(request, pages, start, tokens, scored=len(tokens))])
                parts.append(torch.tensor(rounds.memory.live("logits")))
            start += size
        return torch.cat(parts)


def _spread(values: Tensor, counted: Tensor) -> Tensor:
    """Each row's standard deviation. A shift of a whole row changes no probability."""
    centre = values.masked_fill(~counted, 0).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
    return (values - centre).masked_fill(~counted, 0).norm(dim=1) / counted.sum(1).sqrt()


def _with_float32_state(plan: TorchPlan) -> TorchPlan:
    state, size = {}, 0
    for name, entry in plan.state.items():
        state[name] = replace(entry, offset=size, dtype="int32" if entry.dtype == "int32" else "float32")
        size += 4 * entry.width
    return replace(plan, state=state, page_bytes=size)
