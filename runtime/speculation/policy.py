"""How much each sequence drafts and verifies. The engine asks, and reports what came of it."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from specc.runtime.artifact.plan import DrafterTraits
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import Block, BlockResult, Rounds
from specc.runtime.engine.sequences import Sequence
from specc.runtime.speculation.backoff import Backoff
from specc.runtime.speculation.catch_up import CatchUp
from specc.runtime.speculation.costs import GUESS, Costs
from specc.runtime.speculation.drafts import CHAIN, COPIED, FORCED, RECYCLED, Calibration
from specc.runtime.speculation.guided import guided
from specc.runtime.speculation.pacing import Offers, Pacer
from specc.runtime.speculation.profiler import Profiler
from specc.runtime.speculation.rest import Rest

Batch = list[tuple[Sequence, Block]]
_FREE = COPIED | RECYCLED | FORCED  # drafts that need no drafter
_PATIENCE_GROWTH = 4  # each time that the costs are measured again


def offers_of(adaptive: list[Sequence]) -> Offers:
    pairs = [
        (x.drafts.survivals()[: x.request.tokens_left - 1] if x.drafts.tokens else [], x.cached)
        for x in adaptive
    ]
    return Offers.of(pairs)


class DraftPolicy:
    """A sequence gets one `admit`. A round is `begin_round`, `instruct` and `share`, `observe`, `end_round`.

    On a GPU, `observe` may instead come within the next round.

    A request is adaptive if its `draft_tokens` is None. The others get the length that they asked for.
    """

    def __init__(
        self, drafter: DrafterTraits, max_drafts: int, profiler: Profiler | None = None, teaches: bool = False
    ) -> None:
        self.teaches = teaches  # whether requests that grow trees write to the draft table
        self._drafter, self._max_drafts, self._pacer = drafter, max_drafts, Pacer(Costs(GUESS))
        self._profiler, self.needs_costs, self._most_doubt = profiler, profiler is not None, 1
        self._calibration, self._backoffs = Calibration(), defaultdict[int, Backoff](Backoff)
        self._catch_up = CatchUp(self._pacer.costs.drafter)
        self._running, self._round_seconds, self._is_saturated = set[Request](), 1.0, False
        self._shared, self._min_survival = Backoff(), 0.0  # this round's
        self._rests, self._is_resting = defaultdict[int, Rest](Rest), False
        self._clock, self._began = profiler.clock if profiler else lambda: 0.0, 0.0
        self._gained: float | None = None  # by this round's speculation, in plain rounds, if it was timed

    def learn_costs(self, rounds: Rounds, page: int, slots: list[int]) -> None:
        assert self._profiler
        costs, self.needs_costs = self._profiler.costs(rounds, page, slots), False
        self._pacer, self._catch_up.costs = Pacer(costs), costs.drafter

    def admit(self, sequence: Sequence, lengths: list[int]) -> None:
        """Sets `has_drafter`. `lengths` are those of the batch that the sequence is about to be part of."""
        shared, wanted = self._backoff(len(lengths)), sequence.request.draft_tokens
        sequence.backoff, sequence.has_drafter = shared.for_request(), wanted != 0
        if wanted is None and self._drafter.reads_states:  # such a drafter costs time even while it is paused
            is_full = self._pacer.is_saturated(len(lengths), sum(lengths))
            sequence.has_drafter = not (shared.is_long_paused or is_full)

    def begin_round(self, running: Collection[Sequence]) -> None:
        self._began, self._gained = self._clock(), None
        requests, cached = {each.request for each in running}, sum([each.cached for each in running])
        for request in self._running - requests:
            self._catch_up.note_answer(len(request.token_ids))
        self._running, self._round_seconds = requests, self._pacer.costs.plain(len(running), cached)
        self._is_saturated = self._pacer.is_saturated(len(running), cached)
        self._shared, self._min_survival = self._backoff(len(running)), self._pacer.min_survival()
        self._is_resting = self._rest.is_on and not any(each.grammar for each in requests)

    def end_round(self, seconds: float) -> None:
        """`seconds` were the program's, and the rest of the time since `begin_round` was the host's."""
        host = self._clock() - self._began - seconds
        if self._is_resting:
            self._rest.note_resting(host)
        elif self._gained is not None and not any(each.grammar for each in self._running):
            self._rest.note_speculating(host, self._pacer.plain_seconds, self._gained)

    def follow_grammar(self, sequence: Sequence) -> None:
        """Revises the drafts that a round has left. The grammar must have reached the anchor."""
        request, wanted = sequence.request, sequence.request.draft_tokens
        if request.grammar and wanted != 0:
            most, least = (wanted, 0.0) if wanted else (self._max_drafts, self._pacer.least_verified())
            sequence.drafts = guided(sequence.drafts, request.grammar, most, request.tree, least)

    def share(self, offers: Offers, taken: int, room: int) -> NDArray[np.int64]:
        """How many drafts of each to verify. `taken` rows, their anchors among them, leave `room` more."""
        if self._is_resting:
            return np.zeros_like(offers.lengths)
        counts = self._pacer.share(offers, taken, room)
        self._min_survival = self._pacer.min_survival()
        return counts

    def instruct(self, sequence: Sequence, block: Block, chain: int | None = None) -> None:
        """Sets the block's fields for the drafter. `chain` is how much of its last chain is verified."""
        request = sequence.request
        if request.draft_tokens is None and self._is_resting:
            block.draft_steps = 0 if sequence.has_drafter and self._drafter.reads_states else -1
        elif request.draft_tokens is None:
            block.draft_steps = self._adaptive_steps(sequence, chain)
            block.min_survival = self._min_survival
            block.tree_size = self._max_drafts if request.tree and not self._is_saturated else 0
        elif request.draft_tokens:
            block.draft_steps = min(request.draft_tokens, self._drafter.max_steps)
            block.tree_size = request.draft_tokens if request.tree else 0
        if block.tree_size and self._drafter.is_lookup:
            block.draft_steps = 0
        block.odds, block.teaches = self._calibration.odds, self.teaches and block.tree_size > 0

    def observe(self, batch: Batch, results: list[BlockResult], seconds: float, drafting: float) -> None:
        """`drafting` is part of `seconds`."""
        if self._is_resting:
            return
        earned = [
            self._judge(block, result)
            for (_, block), result in zip(batch, results, strict=True)
            if block.tree_size or block.request.draft_tokens is None
        ]
        # Catching up is paid once for a prompt or a pause, and says nothing of the rounds to come.
        read = [result.absorbed - block.absorbed for (_, block), result in zip(batch, results, strict=True)]
        caught_up = sum(filter(self._is_far, read)) if self._is_far(max(read)) else 0
        self._catch_up.note_round(seconds, caught_up)
        is_steady = not caught_up and all(x.offered and x.request.draft_tokens is None for _, x in batch)
        if is_steady and not self._is_saturated:
            tokens, steps = sum(len(each.committed) for each in results), max(each.steps for each in results)
            sizes = [(block.scored - 1, block.start) for _, block in batch]
            costs = self._pacer.time_round(sizes, tokens, steps, seconds - drafting, drafting)
            if not (self._drafter.is_lookup and all(block.tree_size for _, block in batch)):
                self._settle(batch, results, earned, *costs)
            self._gained = (tokens - costs[1]) / len(batch) - 1 - costs[0]
            if self._profiler and not self.needs_costs and self._pacer.doubt >= self._most_doubt:
                self._profiler.discard()
                self.needs_costs, self._most_doubt = True, self._most_doubt * _PATIENCE_GROWTH

    @property
    def _rest(self) -> Rest:
        return self._rests[len(self._running).bit_length()]

    def _is_far(self, positions: int) -> bool:
        """Whether that is more than a drafter reads in a usual round."""
        return positions > 2 * (self._max_drafts + 1)

    def _adaptive_steps(self, sequence: Sequence, chain: int | None) -> int:
        """While drafting is paused at this size of batch, only a sequence with credit of its own drafts."""
        drafter, shared = self._drafter, self._shared
        is_trusted = sequence.backoff.balance > 0 or not shared.paused_for
        if drafter.reads_states and shared.is_long_paused and not is_trusted:
            sequence.has_drafter = False
        if not sequence.has_drafter:
            return -1
        may_draft = is_trusted and not self._is_saturated and self._may_catch_up(sequence)
        most = drafter.max_steps if may_draft else 0
        return sequence.backoff.steps(most, chain if drafter.drafts_in_blocks else None)

    def _may_catch_up(self, sequence: Sequence) -> bool:
        behind = max(sequence.cached, sequence.prefill_length) - sequence.absorbed
        return self._catch_up.pays(
            sequence.request, behind * self._is_far(behind), self._round_seconds, len(self._running)
        )

    def _judge(self, block: Block, result: BlockResult) -> tuple[int, int]:
        """Counts the drafts accepted and verified, leaving out those that need no drafter."""
        if not ((drafts := block.offered) and drafts.tokens):
            return 0, 0
        verdicts = drafts.judged(result.committed)
        self._calibration.learn(drafts, verdicts)
        own = [i for i, each in enumerate(drafts.origins[: block.scored - 1]) if not each & _FREE]
        accepted = 0
        for draft, is_right in verdicts:
            accepted += is_right and draft in own
            if drafts.origins[draft] & CHAIN:
                self._pacer.note_first_choice(is_right)
        return accepted, len(own)

    def _settle(
        self,
        batch: Batch,
        results: list[BlockResult],
        earned: list[tuple[int, int]],
        drafting: float,
        rows: float,
    ) -> None:
        """`drafting` and `rows` are what drafting and the drafts' rows cost, in plain rounds."""
        row = rows / max(sum(block.scored - 1 for _, block in batch), 1)
        gains = [accepted - row * verified for accepted, verified in earned]
        self._backoff(len(batch)).settle(sum(gains) / len(batch) - drafting)
        # All wait for the drafter, and those that called it pay.
        charge = drafting * len(batch) / max(sum(each.steps > 0 for each in results), 1)
        for (sequence, _), result, gain in zip(batch, results, gains, strict=True):
            sequence.backoff.settle(gain - charge * (result.steps > 0))
            if result.steps:
                self._catch_up.note_drafting(gain - charge, len(result.committed))

    def _backoff(self, sequences: int) -> Backoff:
        return self._backoffs[sequences.bit_length()]
