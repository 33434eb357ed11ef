"""Runs requests to their end, a round at a time, in one ragged batch."""

from collections import deque
from dataclasses import dataclass, field, replace

from specc.runtime.pacing import Account, Pacer
from specc.runtime.pages import Pages
from specc.runtime.request import Request, Verification
from specc.runtime.rounds import Block, Outcome, Rounds

_BLOCK_GROWTH = 2


@dataclass
class _Sequence:
    """cached <= prompt + output - 1, and equal once the prompt is read: the newest token is the anchor."""

    request: Request
    reserved: int  # pages that it may come to need
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    absorbed: int = 0
    drafts: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    account: Account = field(default_factory=Account)

    @property
    def is_decoding(self) -> bool:
        return self.cached >= len(self.request.prompt)


class Engine:
    """Not thread-safe: `Model` holds the lock."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds, self.pages = rounds, Pages(rounds.memory.pages)
        self._pacer = Pacer()
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, _Sequence] = {}

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Does nothing if the request has ended."""
        if sequence := self._running.pop(request, None):
            self.pages.give_back(sequence.pages)
        elif not request.finish_reason and request in self._waiting:
            self._waiting.remove(request)

    def step(self) -> list[Block]:
        """One round, or several where the artifact can loop. Returns the first one's blocks, in order."""
        self._admit()
        batch, room = [], self.rounds.max_rows
        for sequence in sorted(self._running.values(), key=lambda each: not each.is_decoding):
            if room and len((block := self._block(sequence, room)).tokens) <= room:
                batch.append((sequence, block))
                room -= len(block.tokens)
        if not batch:
            return []
        blocks = [block for _, block in batch]
        if self._may_loop():
            self._loop(batch)
            return blocks
        outcomes = self.rounds.run(blocks)
        if all(sequence.is_decoding for sequence, _ in batch):
            self._learn(batch, outcomes)
        for (sequence, block), outcome in zip(batch, outcomes, strict=True):
            self._commit(sequence, block, outcome)
        return blocks

    def close(self) -> None:
        self.rounds.close()
        del self.rounds

    def _may_loop(self) -> bool:
        """Only at fixed lengths, and while the host has nothing to do between rounds."""
        requests = self._running.keys()
        return (
            self.rounds.looped_rounds > 1
            and all(each.is_decoding for each in self._running.values())
            and all(each.draft_tokens and each.top_logprobs is None for each in requests)
            and sum((each.draft_tokens or 0) + 1 for each in requests) <= self.rounds.max_rows
        )

    def _loop(self, batch: list[tuple[_Sequence, Block]]) -> None:
        for sequence, block in batch:
            self._grow(sequence, self.rounds.looped_rounds * (block.draft_steps + 1))
        for (sequence, block), outcomes in zip(
            batch, self.rounds.loop([each for _, each in batch]), strict=True
        ):
            for outcome in outcomes:
                self._commit(sequence, block, outcome)
                block = replace(block, tokens=[outcome.committed[-1], *outcome.drafts])

    def _grow(self, sequence: _Sequence, rows: int) -> None:
        while len(sequence.pages) < min(self._pages_for(sequence.cached + rows), sequence.reserved):
            sequence.pages.append(self.pages.take())

    def _pages_for(self, positions: int) -> int:
        """With room for a block of drafts past the newest token."""
        return -(-(positions + self.rounds.max_drafts + 1) // self.rounds.page_size)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.rounds.max_sequences:
            request = self._waiting[0]
            needed = self._pages_for(len(request.prompt) + request.max_tokens)
            if needed + sum(each.reserved for each in self._running.values()) > self.rounds.memory.pages:
                return
            self._running[self._waiting.popleft()] = _Sequence(request, needed)

    def _block(self, sequence: _Sequence, room: int) -> Block:
        request, is_auto = sequence.request, sequence.request.draft_tokens is None
        if sequence.is_decoding:
            useful = sequence.confidences[: request.max_tokens - len(request.token_ids) - 1]
            count = self._pacer.worth_verifying(useful) if is_auto else len(sequence.drafts)
            tokens = [request.token_ids[-1], *sequence.drafts[:count]]
            scored = len(tokens)
        else:
            tokens = request.prompt[sequence.cached : sequence.cached + room]
            scored = int(sequence.cached + len(tokens) == len(request.prompt))
        self._grow(sequence, len(tokens))
        block = Block(request, sequence.pages, sequence.cached, tokens, scored, absorbed=sequence.absorbed)
        if is_auto:
            block.draft_steps = 0 if sequence.account.paused_for else self.rounds.max_drafts
            if self.rounds.drafts_in_blocks and sequence.is_decoding:
                # A block cannot stop early, and one that is much longer than this one is seldom verified.
                block.draft_steps = min(block.draft_steps, len(tokens) - 1 + _BLOCK_GROWTH)
            block.min_survival = self._pacer.min_survival()
        elif request.draft_tokens:
            block.draft_steps = request.draft_tokens
        return block

    def _learn(self, batch: list[tuple[_Sequence, Block]], outcomes: list[Outcome]) -> None:
        drafting = self.rounds.drafting_seconds
        self._pacer.time_round(
            rows=sum(len(block.tokens) for _, block in batch),
            steps=max(len(outcome.drafts) for outcome in outcomes),
            tokens=sum(len(outcome.committed) for outcome in outcomes),
            verifying=self.rounds.seconds - drafting,
            drafting=drafting,
        )
        for (sequence, block), outcome in zip(batch, outcomes, strict=True):
            if sequence.request.draft_tokens is None:
                verified, accepted = len(block.tokens) - 1, len(outcome.committed) - 1
                # The first draft that was not verified can still be compared with the last pick.
                foreseen = accepted + (sequence.drafts[accepted : accepted + 1] == outcome.committed[-1:])
                self._pacer.calibrate(sequence.confidences[: accepted + 1], foreseen)
                self._pacer.settle(sequence.account, verified, accepted, drafting / len(batch))

    def _commit(self, sequence: _Sequence, block: Block, outcome: Outcome) -> None:
        request, committed = sequence.request, outcome.committed
        if sequence.is_decoding:
            drafted = list(block.tokens[1:])
            accepted = sum(draft == token for draft, token in zip(drafted, committed, strict=False))
            request.verifications.append(Verification(drafted, accepted))
        sequence.cached += len(committed) if sequence.is_decoding else len(block.tokens)
        sequence.absorbed, sequence.drafts, sequence.confidences = (
            outcome.absorbed,
            outcome.drafts,
            outcome.confidences,
        )
        request.token_ids += committed
        request.logprobs += outcome.logprobs
        if committed and committed[-1] in request.end_ids:
            request.finish_reason = "stop"
        elif len(request.token_ids) >= request.max_tokens:
            request.finish_reason = "length"
        if request.finish_reason:
            self.cancel(request)
