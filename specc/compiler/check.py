"""Compares compiled logits with the source model's, through prefill, decoding and verification.

Also compares speculative rounds with plain decoding.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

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
from specc.runtime.engine.request import Request, TokenLogprobs
from specc.runtime.engine.rounds import Block, Rounds
from specc.runtime.executors.memory import Memory

_CHUNKS = (13, 1, 16, 1, 4)  # the last crosses into a second page
_REFERENCE_CHUNKS = (14, 21)  # each reads all the weights, and a definition has no tiles to cover
# On a row's error as a share of its logits' spread. Rounding to 16 bits alone moves logits by a few percent.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 2e-3, 0.3
_PROMPT, _ANSWER = 3, 4  # for speculation; in so short a text, one wrong KV cache entry shows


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

    def speculation(self, rounds: Rounds, tolerance: float) -> None:
        """Runs `round` on a tree with rejected drafts. `tolerance` is on log-probabilities."""
        if len(self.tokens) < _PROMPT + _ANSWER:
            return
        vocabulary, pages = self._expected.shape[1], _first_pages(rounds)
        request = Request(self.tokens[:_PROMPT], _ANSWER + 1, top_logprobs=min(vocabulary, 5))
        plain = _decoded(rounds, request, pages)
        if len(plain) < _ANSWER:  # the model's own answer leads to logits that are not finite
            return
        # On the other page, where plain decoding has left no right entries.
        for position, (ours, theirs) in enumerate(
            zip_longest(_speculated(rounds, request, pages[::-1], plain, vocabulary), plain), _PROMPT
        ):
            if not (ours and theirs and _are_close(ours, theirs, tolerance)):
                raise CompileError(
                    f"speculation changes the output of {self._name} at position {position}; "
                    "a pass or a kernel is at fault, so please report one of specc's own"
                )
            if ours.token_id != theirs.token_id:  # a near tie, after which the texts differ
                return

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
        request, pages = Request(self.tokens, max_tokens=1, top_logprobs=0), _first_pages(rounds)
        parts, start = [], 0
        for size in chunks:
            if tokens := self.tokens[start : start + size]:
                rounds.run([Block(request, pages, start, tokens, scored=len(tokens))])
                parts.append(torch.tensor(rounds.memory.live("logits")))
            start += size
        return torch.cat(parts)


def _first_pages(rounds: Rounds) -> range:
    return range(min(2, rounds.memory.pages, rounds.memory.buffers["page_table"].shape[1]))


def _decoded(rounds: Rounds, request: Request, pages: range) -> list[TokenLogprobs]:
    answer, start, tokens = list[TokenLogprobs](), 0, request.prompt
    while tokens and len(answer) < _ANSWER:
        (result,) = rounds.run([Block(request, pages, start, tokens, scored=1)])
        answer, start, tokens = answer + result.logprobs, start + len(tokens), result.committed
    return answer


def _speculated(
    rounds: Rounds, request: Request, pages: range, plain: list[TokenLogprobs], vocabulary: int
) -> list[TokenLogprobs]:
    """The right draft follows a wrong sibling, so its KV cache entries must move. Its child is wrong too."""
    first, second, third = (each.token_id for each in plain[:3])
    size = min(rounds.max_drafts + 1, 4)
    tree = [first, (second + 1) % vocabulary, second, (third + 1) % vocabulary][:size]
    blocks = [
        Block(request, pages, 0, request.prompt, scored=1, draft_steps=1),
        Block(request, pages, _PROMPT, tree, size, [-1, 0, 0, 2][:size], draft_steps=1, tree_size=size - 1),
    ]
    for done in range(3 if size > 2 else 2, _ANSWER):
        blocks.append(Block(request, pages, _PROMPT + done - 1, [plain[done - 1].token_id], 1, draft_steps=0))
    answer, absorbed = list[TokenLogprobs](), 0
    for block in blocks:
        (result,) = rounds.run([replace(block, absorbed=min(absorbed, block.start + 1))])
        answer, absorbed = answer + result.logprobs, result.absorbed
    return answer


def _are_close(ours: TokenLogprobs, theirs: TokenLogprobs, tolerance: float) -> bool:
    """The pick's log-probability, and those of the best tokens."""
    pairs = [
        (ours.logprob, theirs.logprob),
        *((x, y) for (_, x), (_, y) in zip(ours.top, theirs.top, strict=True)),
    ]
    return ours.token_id in dict(theirs.top) and all(
        math.isclose(x, y, rel_tol=1e-6, abs_tol=tolerance) for x, y in pairs
    )


def _spread(values: Tensor, counted: Tensor) -> Tensor:
    """Each row's standard deviation. A shift of a whole row changes no probability."""
    centre = values.masked_fill(~counted, 0).sum(1, keepdim=True) / counted.sum(1, keepdim=True)
    return (values - centre).masked_fill(~counted, 0).norm(dim=1) / counted.sum(1).sqrt()


def _with_float32_state(plan: TorchPlan) -> TorchPlan:
    state, sizes = {}, Counter[str | None]()
    for name, entry in plan.state.items():
        dtype = "int32" if entry.dtype == "int32" else "float32"
        state[name] = replace(entry, offset=sizes[entry.extent], dtype=dtype)
        sizes[entry.extent] += 4 * entry.width
    return replace(plan, state=state, page_bytes=sizes["pages"])
