"""The engine for a GPU, which does most of the host's work while the device runs a round.

A round leaves its results in tables. In a large batch, most sequences are *carried*: their rows of the next
round are made from those tables as whole arrays. Their results are committed, and their blocks made, only
once that round is queued, and new requests are admitted then too. So between steps the carried requests are a
round behind. A sequence that ends, or has a grammar or log-probabilities, is committed at once.
"""

from collections.abc import Callable
from functools import partial

from specc.runtime.engine.carry import Carry, Seats
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.inputs import NOTHING_CARRIED, Carried
from specc.runtime.engine.rounds import Block, BlockResult
from specc.runtime.engine.sequences import Sequence
from specc.runtime.speculation.policy import Batch, offers_of

LEAST_CARRIED = 16  # sequences; for fewer, arrays take longer than blocks


def _nothing() -> None:
    pass


class OverlappedEngine(Engine):
    """`meanwhile` is its caller's work for the time of each round."""

    meanwhile: Callable[[], None] = staticmethod(_nothing)

    def reset(self) -> None:
        super().reset()
        self._seats: Seats | None = None  # of the last round, if any are to be carried
        self._deferred: Callable[[], None] = _nothing

    def step(self) -> list[Block]:
        self._make_room()
        carried, drafts, others = self._next_round()
        if not (drafts or others):
            self._catch_up()
            return []
        batch, blocks = Batch(), [block for _, block in others]
        with_grammar = [each for each in blocks if each.request.grammar]
        for block in with_grammar:
            block.masks = dict.fromkeys(range(block.scored))

        def fill_masks() -> None:
            for block in with_grammar:
                self._with_masks(block)

        def meanwhile() -> None:
            self._catch_up()
            batch.extend(self._verify_blocks(drafts) + others)
            # A slot of recurrent state needs the accepted path before the next round.
            may_carry = len(batch) >= LEAST_CARRIED and not self.rounds.memory.slots
            self._seats = Seats(batch) if may_carry or drafts else None
            if self._seats:
                self._make_room(blocks=2)  # this round's and the next
                self._admit()
            self.meanwhile()

        outcomes = self.rounds.run_beside(carried, blocks, fill_masks, meanwhile)
        self._end_round(batch, dict(enumerate(outcomes, len(drafts))))
        return [block for _, block in batch]

    def _next_round(self) -> tuple[Carried, list[tuple[Sequence, int]], Batch]:
        """The carried rows, each of their sequences with its number of drafts, and the others' blocks."""
        carry = self._seats and Carry(self._seats, self.running)
        if not (carry and carry.sequences):
            self._admit()
            return NOTHING_CARRIED, [], self._batch()
        self._policy.begin_round(running := self.running.values())
        counts, is_carried = carry.fixed_counts, set(carry.sequences)
        rest = [each for each in running if each not in is_carried]
        others, adaptive, room = self._fixed_blocks(rest, len(counts) + int(counts.sum()))
        if adaptive or carry.is_adaptive.any():
            offers = carry.offers().then(offers_of(adaptive)) if adaptive else carry.offers()
            shares = self._policy.share(offers, self.rounds.max_rows - room, room)
            counts[carry.is_adaptive] = shares[: (first := len(shares) - len(adaptive))]
            others += self._verify_blocks(zip(adaptive, shares[first:].tolist(), strict=True))
        return carry.laid_out(counts), list(zip(carry.sequences, counts.tolist(), strict=True)), others

    def _end_round(self, batch: Batch, results: dict[int, BlockResult]) -> None:
        """`results` are those of the sequences that were not carried, by seat."""
        rounds, seats = self.rounds, self._seats
        if seats:
            seats.read(rounds)
            results |= {seat: seats.result(seat) for seat in seats.stopped if seat not in results}
        self._commit_running(batch, results)
        self._deferred = partial(self._settle, batch, results, seats, rounds.seconds, rounds.drafting_seconds)
        is_worth_it = seats and len(batch) - len(seats.stopped) >= LEAST_CARRIED
        if not (seats and is_worth_it and len(self.running) + seats.fixed_counts.sum() <= rounds.max_rows):
            self._seats = None
            self._catch_up()
        self._policy.end_round(rounds.seconds)

    def _catch_up(self) -> None:
        deferred, self._deferred = self._deferred, _nothing
        deferred()

    def _settle(
        self, batch: Batch, done: dict[int, BlockResult], seats: Seats | None, seconds: float, drafting: float
    ) -> None:
        late = {seat: seats.result(seat) for seat in range(len(batch)) if seat not in done} if seats else {}
        results = done | late
        self._policy.observe(batch, [results[seat] for seat in range(len(batch))], seconds, drafting)
        self._commit_running(batch, late)

    def _commit_running(self, batch: Batch, results: dict[int, BlockResult]) -> None:
        """One that was pre-empted since its round began will compute those tokens again."""
        for seat, result in results.items():
            sequence, block = batch[seat]
            if self.running.get(sequence.request) is sequence:
                results[seat] = self._within_grammar(block, result)
                self._commit(sequence, block, results[seat])
