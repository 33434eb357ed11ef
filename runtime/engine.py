"""Runs requests to their end, a round at a time, in one ragged batch."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from specc.runtime.costs import GUESS, Costs, Table
from specc.runtime.drafts import CHAIN, COPIED, Calibration, Drafts
from specc.runtime.errors import SpeccError
from specc.runtime.pacing import Pacer
from specc.runtime.pages import Pages
from specc.runtime.request import Request, Verification
from specc.runtime.rounds import Block, Outcome, Rounds
from specc.runtime.sequences import Sequence

_PROMPT_ROWS_BESIDE_DECODING = 96  # more would stall the others, and be no faster

_Batch = list[tuple[Sequence, Block]]


@dataclass
class Totals:
    """Since the engine was made."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of prompts, found in the prefix cache
    generated_tokens: int = 0
    preemptions: int = 0
    drafted: int = 0
    by_accepted: Counter[int] = field(default_factory=Counter)  # verifications that had drafts


class Engine:
    """Not thread-safe: `Model` holds the lock.

    `cost_table` is asked once, with a page to scribble on. Up to `idle_pages` are kept for their prefixes.
    """

    def __init__(
        self, rounds: Rounds, cost_table: Callable[[Rounds, int], Table] | None = None, idle_pages: int = 0
    ) -> None:
        self.rounds, self.pages, self.totals = rounds, Pages(rounds.memory.pages, idle_pages), Totals()
        self._pacer, self._cost_table = Pacer(Costs(GUESS, rounds.max_rows)), cost_table
        self._calibrations = Calibration(), Calibration()  # of greedy and of sampled requests
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Sequence] = {}

    @property
    def longest_text(self) -> int:
        """That the pool can hold."""
        return self.pages.total * self.rounds.page_size - self.rounds.max_drafts - 1

    def know_costs(self) -> None:
        if self._cost_table and self.pages.free:
            page = self.pages.take()
            try:
                self._pacer = Pacer(Costs(self._cost_table(self.rounds, page), self.rounds.max_rows))
            finally:
                self.pages.give_back([page])
            self._cost_table = None

    def submit(self, request: Request) -> None:
        if request.draft_tokens is None:
            self.know_costs()
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Does nothing if the request has ended."""
        if sequence := self.running.pop(request, None):
            self.pages.give_back(sequence.pages)
        elif not request.finish_reason and request in self.waiting:
            self.waiting.remove(request)

    def step(self) -> list[Block]:
        """One round, or several where the artifact can loop. Returns the first one's blocks, in order."""
        self._make_room()
        self._admit()
        batch = [each for each in self._batch() if self._with_masks(*each)]
        if not batch:
            return []
        blocks = [block for _, block in batch]
        if self._may_loop(batch):
            self._loop(batch)
            return blocks
        outcomes = self.rounds.run(blocks)
        self._learn(batch, outcomes)
        for (sequence, block), outcome in zip(batch, outcomes, strict=True):
            self._commit(sequence, block, outcome)
        return blocks

    def close(self) -> None:
        self.rounds.close()
        del self.rounds

    def _make_room(self) -> None:
        """For every decoding sequence's next block. The newest requests give way, and are computed again."""
        rows = self.rounds.max_drafts + 1
        for request, sequence in list(self.running.items()):
            while sequence.is_decoding and request in self.running:
                if sequence.missing_pages(rows) <= self.pages.free:
                    sequence.grow(rows)
                    break
                self.cancel(newest := next(reversed(self.running)))
                self.waiting.appendleft(newest)
                self.totals.preemptions += 1

    def _admit(self) -> None:
        """Only as prompts can be read, so that a request finds the pages of the one before it."""
        while self.waiting and len(self.running) < self.rounds.max_sequences:
            if (
                sum(max(each.to_read - each.cached, 0) for each in self.running.values())
                >= self.rounds.max_rows
            ):
                return
            request = self.waiting[0]
            sequence = Sequence(request, self.pages, self.rounds)
            sequence.take_cached_prefix()
            rows = sequence.to_read - sequence.cached
            if sequence.missing_pages(rows) + len(self.running) > self.pages.free:  # the others will grow
                self.pages.give_back(sequence.pages)
                return
            sequence.grow(rows)
            self.running[self.waiting.popleft()] = sequence
            if request.cached_tokens is None:
                request.cached_tokens = sequence.cached
                self.totals.prompt_tokens += len(request.prompt)
                self.totals.cached_tokens += sequence.cached

    def _batch(self) -> _Batch:
        """Fixed lengths and anchors come first, then prompts, and then the drafts that pay."""
        batch, paced, reading, room = [], [], [], self.rounds.max_rows
        for request, sequence in self.running.items():
            if not sequence.is_decoding:
                reading.append(sequence)
            elif request.draft_tokens is None:
                paced.append(sequence)
        room -= len(paced)
        for request, sequence in self.running.items():
            if (
                sequence.is_decoding
                and request.draft_tokens is not None
                and len(sequence.drafts.tokens) < room
            ):
                batch.append((sequence, self._verifying(sequence, len(sequence.drafts.tokens))))
                room -= len(sequence.drafts.tokens) + 1
        left = min(room, _PROMPT_ROWS_BESIDE_DECODING) if batch or paced else room
        for sequence in reading:
            if count := min(left, sequence.to_read - sequence.cached):
                tokens = sequence.request.text(sequence.cached, count)
                batch.append(
                    (
                        sequence,
                        self._block(sequence, tokens, int(sequence.cached + count == sequence.to_read)),
                    )
                )
                left, room = left - count, room - count
        if paced:
            offers = [
                (each.drafts.survivals()[: each.request.tokens_left - 1], each.cached) for each in paced
            ]
            counts = self._pacer.share(offers, self.rounds.max_rows - room, room)
            batch += [(each, self._verifying(each, count)) for each, count in zip(paced, counts, strict=True)]
        return batch

    def _verifying(self, sequence: Sequence, count: int) -> Block:
        drafts, parents, chain = sequence.drafts.laid_out(count)
        block = self._block(sequence, [sequence.request.token_ids[-1], *drafts], count + 1, chain)
        block.parents, block.absorbed = parents, min(sequence.absorbed, sequence.cached + 1 + chain)
        return block

    def _block(self, sequence: Sequence, tokens: list[int], scored: int, chain: int | None = None) -> Block:
        request, rounds = sequence.request, self.rounds
        block = Block(request, sequence.pages, sequence.cached, tokens, scored, absorbed=sequence.absorbed)
        if request.draft_tokens is None:
            most = 0 if self._pacer.is_saturated else rounds.max_steps
            block.draft_steps = sequence.account.steps(most, chain if rounds.drafts_in_blocks else None)
            block.min_survival = self._pacer.min_survival()
        elif request.draft_tokens:
            block.draft_steps = min(request.draft_tokens, rounds.max_steps)
        if request.tree and request.draft_tokens != 0:
            block.tree_size = request.draft_tokens or rounds.max_drafts
        block.odds = self._calibrations[request.sampling.temperature > 0].odds
        return block

    def _with_masks(self, sequence: Sequence, block: Block) -> bool:
        """False if the request's grammar failed, which ends it."""
        if block.scored and (grammar := block.request.grammar):
            drafts = block.tokens[len(block.tokens) - block.scored + 1 :]
            try:
                block.masks = grammar.masks(
                    block.request.token_ids, drafts, block.parents or range(-1, len(drafts))
                )
            except SpeccError as error:
                block.request.error = str(error)
                self.cancel(block.request)
                return False
        return True

    def _may_loop(self, batch: _Batch) -> bool:
        """Only for chains of fixed lengths, and while the host has nothing to do between rounds."""
        looped = self.rounds.looped_rounds
        return (
            looped > 1
            and len(batch) == len(self.running)
            and all(each.is_decoding for each in self.running.values())
            and all(
                x.draft_tokens and not (x.tree or x.grammar) and x.top_logprobs is None for x in self.running
            )
            and sum(block.draft_steps + 1 for _, block in batch) <= self.rounds.max_rows
            and sum(max(x.missing_pages(looped * (y.draft_steps + 1)), 0) for x, y in batch)
            <= self.pages.free
        )

    def _loop(self, batch: _Batch) -> None:
        for sequence, block in batch:
            sequence.grow(self.rounds.looped_rounds * (block.draft_steps + 1))
        for (sequence, block), outcomes in zip(
            batch, self.rounds.loop([each for _, each in batch]), strict=True
        ):
            for outcome in outcomes:
                self._commit(sequence, block, outcome)
                block = replace(block, tokens=[outcome.committed[-1], *outcome.drafts.tokens])

    def _learn(self, batch: _Batch, outcomes: list[Outcome]) -> None:
        drafting = row = 0.0
        if is_paced := all(x.is_decoding and x.request.draft_tokens is None for x, _ in batch):
            drafting, rows = self._pacer.time_round(
                tokens=sum(len(each.committed) for each in outcomes),
                steps=max(each.steps for each in outcomes),
                verifying=self.rounds.seconds - self.rounds.drafting_seconds,
                drafting=self.rounds.drafting_seconds,
            )
            # All wait for the drafter, and those that called it pay.
            drafting *= len(batch) / max(sum(each.steps > 0 for each in outcomes), 1)
            row = rows / max(sum(block.scored - 1 for _, block in batch), 1)
        for (sequence, block), outcome in zip(batch, outcomes, strict=True):
            if not (block.tree_size or block.request.draft_tokens is None):
                continue
            drafts, verified = sequence.drafts, block.scored - 1
            verdicts = drafts.judged(outcome.committed)
            self._calibrations[block.request.sampling.temperature > 0].learn(drafts, verdicts)
            for draft, is_right in verdicts:
                if drafts.origins[draft] & CHAIN:
                    self._pacer.note_first_choice(is_right)
            if is_paced and not self._pacer.is_saturated:  # copied drafts come without the drafter
                earned = sum(
                    is_right for i, is_right in verdicts if i < verified and not drafts.origins[i] & COPIED
                )
                own = sum(not each & COPIED for each in drafts.origins[:verified])
                sequence.account.settle(earned - drafting - row * own)

    def _commit(self, sequence: Sequence, block: Block, outcome: Outcome) -> None:
        request, committed, totals = sequence.request, outcome.committed, self.totals
        if sequence.is_decoding:
            request.verifications.append(done := Verification.of(block.tokens[1:], block.parents, committed))
            if done.drafted:
                totals.drafted += len(done.drafted)
                totals.by_accepted[done.accepted] += 1
        elif committed and request.token_ids:  # after a pre-emption
            request.verifications.append(Verification([], 0))
        sequence.cached += len(committed) if sequence.is_decoding else len(block.tokens)
        sequence.absorbed, sequence.drafts = outcome.absorbed, outcome.drafts if committed else Drafts()
        request.token_ids += committed
        request.logprobs += outcome.logprobs
        totals.generated_tokens += len(committed)
        if self.pages.most_idle:
            sequence.publish()
        if committed and committed[-1] in request.end_ids:
            request.finish_reason = "stop"
        elif not request.tokens_left:
            request.finish_reason = "length"
        if request.finish_reason:
            self.cancel(request)
