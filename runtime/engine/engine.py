"""Runs requests to their end, a round at a time, in one ragged batch."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

from specc.runtime.engine.pages import Pages
from specc.runtime.engine.request import Request, Verification
from specc.runtime.engine.rounds import Block, BlockResult, Rounds
from specc.runtime.engine.sequences import Sequence
from specc.runtime.errors import SpeccError
from specc.runtime.speculation.backoff import Account
from specc.runtime.speculation.costs import GUESS, Costs, Table
from specc.runtime.speculation.drafts import CHAIN, COPIED, Calibration, Drafts
from specc.runtime.speculation.pacing import Pacer

_PROMPT_SHARE = 3  # beside decoding, prompts get one row in this many: more would stall the others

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
        self._pacer, self._cost_table = Pacer(Costs(GUESS)), cost_table
        self._calibrations = Calibration(), Calibration()  # of greedy and of sampled requests
        self._accounts, self._is_saturated = defaultdict[int, Account](Account), False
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
                self._pacer = Pacer(Costs(self._cost_table(self.rounds, page)))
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
            sequence = self._new_sequence(request := self.waiting[0])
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

    def _new_sequence(self, request: Request) -> Sequence:
        """A drafter that reads states costs time even as it waits, so some requests go without it."""
        rounds, free = self.rounds, self.pages.free * self.rounds.page_size
        coming = [
            len(each.prompt) + len(each.token_ids)
            for each in islice(self.waiting, rounds.max_sequences - len(self.running))
        ]
        lengths = [max(each.cached, each.to_read) for each in self.running.values()]
        lengths += coming[: max(sum(total <= free for total in accumulate(coming)), 1)]
        account, has_drafter = self._account(len(lengths)), request.draft_tokens != 0
        if request.draft_tokens is None and rounds.drafter.reads_states:
            has_drafter = not (account.is_long_paused or self._pacer.is_saturated(len(lengths), sum(lengths)))
        return Sequence(request, self.pages, rounds, account.for_request(), has_drafter)

    def _account(self, sequences: int) -> Account:
        return self._accounts[sequences.bit_length()]

    def _batch(self) -> _Batch:
        """Fixed lengths and anchors come first, then prompts, and then the drafts that pay."""
        batch, paced, reading, room = [], [], [], self.rounds.max_rows
        cached = sum(each.cached for each in self.running.values())
        self._is_saturated = self._pacer.is_saturated(len(self.running), cached)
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
        left = min(room, self.rounds.max_rows // _PROMPT_SHARE) if batch or paced else room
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
            block.draft_steps = self._paced_steps(sequence, chain)
            block.min_survival = self._pacer.min_survival()
            block.tree_size = rounds.max_drafts if request.tree and not self._is_saturated else 0
        elif request.draft_tokens:
            block.draft_steps = min(request.draft_tokens, rounds.drafter.max_steps)
            block.tree_size = request.draft_tokens if request.tree else 0
        block.odds = self._calibrations[request.sampling.temperature > 0].odds
        return block

    def _paced_steps(self, sequence: Sequence, chain: int | None) -> int:
        """While the engine's account is paused, only a sequence with credit of its own drafts."""
        rounds, shared = self.rounds, self._account(len(self.running))
        is_trusted = sequence.account.balance > 0 or not shared.paused_for
        if rounds.drafter.reads_states and shared.is_long_paused and not is_trusted:
            sequence.has_drafter = False
        if not sequence.has_drafter:
            return -1
        most = rounds.drafter.max_steps if is_trusted and not self._is_saturated else 0
        return sequence.account.steps(most, chain if rounds.drafter.drafts_in_blocks else None)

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

    def _learn(self, batch: _Batch, outcomes: list[BlockResult]) -> None:
        earned = []
        for (sequence, block), outcome in zip(batch, outcomes, strict=True):
            if block.tree_size or block.request.draft_tokens is None:
                drafts, verdicts = sequence.drafts, sequence.drafts.judged(outcome.committed)
                self._calibrations[block.request.sampling.temperature > 0].learn(drafts, verdicts)
                for draft, is_right in verdicts:
                    if drafts.origins[draft] & CHAIN:
                        self._pacer.note_first_choice(is_right)
                own = [i for i, each in enumerate(drafts.origins[: block.scored - 1]) if not each & COPIED]
                earned.append((sum(is_right for i, is_right in verdicts if i in own), len(own)))
        # Catching up is paid once for a prompt or a pause, and says nothing of the rounds to come.
        if not self._is_saturated and all(
            sequence.is_decoding
            and sequence.request.draft_tokens is None
            and outcome.absorbed - block.absorbed <= 2 * (self.rounds.max_drafts + 1)
            for (sequence, block), outcome in zip(batch, outcomes, strict=True)
        ):
            self._settle(batch, outcomes, earned)

    def _settle(self, batch: _Batch, outcomes: list[BlockResult], earned: list[tuple[int, int]]) -> None:
        """`earned` counts the drafts accepted and verified, without the copies, which need no drafter."""
        drafting, rows = self._pacer.time_round(
            tokens=sum(len(each.committed) for each in outcomes),
            steps=max(each.steps for each in outcomes),
            verifying=self.rounds.seconds - self.rounds.drafting_seconds,
            drafting=self.rounds.drafting_seconds,
        )
        row = rows / max(sum(block.scored - 1 for _, block in batch), 1)
        gains = [accepted - row * verified for accepted, verified in earned]
        self._account(len(batch)).settle(sum(gains) / len(batch) - drafting)
        # All wait for the drafter, and those that called it pay.
        charge = drafting * len(batch) / max(sum(each.steps > 0 for each in outcomes), 1)
        for (sequence, _), outcome, gain in zip(batch, outcomes, gains, strict=True):
            sequence.account.settle(gain - charge * (outcome.steps > 0))

    def _commit(self, sequence: Sequence, block: Block, outcome: BlockResult) -> None:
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
