"""Runs requests to their end, a round at a time, in one ragged batch."""

from collections import Counter, deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, islice
from operator import or_

from specc.runtime.engine.combined_state import state_for
from specc.runtime.engine.request import Request, Verification
from specc.runtime.engine.rounds import Block, BlockResult, Rounds
from specc.runtime.engine.sequences import Sequence
from specc.runtime.engine.state import require
from specc.runtime.errors import SpeccError
from specc.runtime.speculation.drafts import NO_DRAFTS, RECYCLED
from specc.runtime.speculation.policy import Batch, DraftPolicy, offers_of
from specc.runtime.speculation.profiler import SEQUENCES, Profiler

_PREFILL_SHARE = 3  # beside decoding, prefill gets one row in this many: more would stall the others
_NOTHING_DRAFTED = Verification([], 0)
_NOT_FINITE = "the model's logits at position {} are not finite; check its weights, or try --weights f32"


@dataclass
class Totals:
    """Since the engine was made."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of prompts, found in the prefix cache
    generated_tokens: int = 0
    preemptions: int = 0
    drafted: int = 0
    accepted_from_table: int = 0
    by_accepted: Counter[int] = field(default_factory=Counter)  # verifications that had drafts


class Engine:
    """Not thread-safe: `Model` holds the lock. Up to `idle_pages` are kept for their prefixes.

    With none, requests share nothing of their texts, so they do not teach the draft table either.
    """

    def __init__(self, rounds: Rounds, profiler: Profiler | None = None, idle_pages: int = 0) -> None:
        self.rounds, self.totals, self._idle_pages = rounds, Totals(), idle_pages
        self._policy = DraftPolicy(rounds.drafter, rounds.max_drafts, profiler, teaches=idle_pages > 0)
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached prefix, as is needed after a step that was interrupted."""
        self.state = state_for(self.rounds, self._idle_pages)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Sequence] = {}

    @property
    def longest_text(self) -> int:
        """That the cache can hold."""
        return self.state.max_positions - self.rounds.max_drafts - 1

    def know_costs(self) -> None:
        if not self._policy.needs_costs:
            return
        state, places = self.state, []
        with ExitStack() as held:
            for scratch in [Sequence(Request([0], 1)) for _ in range(SEQUENCES)]:
                state.open(scratch, 0)
                held.callback(state.release, scratch)
                if state.can_reserve({scratch: 1}):
                    state.reserve(scratch, 1)
                    state.locate(scratch, block := Block(scratch.request, (), 0, [0], 1))
                    places.append(block)
            if places:
                slots = [each.slots[1] for each in places]
                self._policy.learn_costs(self.rounds, places[0].pages[0], slots)

    def submit(self, request: Request) -> None:
        if request.draft_tokens is None:
            self.know_costs()
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Does nothing if the request has ended."""
        if sequence := self.running.pop(request, None):
            self.state.release(sequence)
        elif not request.finish_reason and request in self.waiting:
            self.waiting.remove(request)

    def step(self) -> list[Block]:
        """One round, or several where the artifact can loop. Returns the first one's blocks, in order."""
        self._make_room()
        self._admit()
        batch = [each for each in self._batch() if not each[1].request.grammar or self._with_masks(each[1])]
        if not batch:
            return []
        blocks = [block for _, block in batch]
        if self._may_loop(batch):
            self._loop(batch)
            return blocks
        outcomes = list(map(self._within_grammar, blocks, self.rounds.run(blocks)))
        self._policy.observe(batch, outcomes, self.rounds.seconds, self.rounds.drafting_seconds)
        for (sequence, block), outcome in zip(batch, outcomes, strict=True):
            self._commit(sequence, block, outcome)
        self._policy.end_round(self.rounds.seconds)
        return blocks

    def freeze_table(self) -> None:
        """For timing one text several times, which the draft table would learn by heart."""
        self._policy.teaches = False

    def close(self) -> None:
        self.rounds.close()
        del self.rounds

    def check_integrity(self) -> None:
        """Raises IntegrityError if the books do not balance. For tests, between steps."""
        self.state.check_integrity(self.running.values())
        queued = [*self.running, *self.waiting]
        require(len(set(queued)) == len(queued), "a request is either running or waiting, once")
        require(not any(each.finish_reason or each.error for each in queued), "a finished request has left")
        require(len(self.running) <= self.rounds.max_sequences, "the running sequences fit a round")
        for request, sequence in self.running.items():
            anchor = len(request.prompt) + len(request.token_ids) - 1
            is_right = sequence.cached == anchor if sequence.is_decoding else sequence.cached <= anchor
            require(is_right, "the cache ends at the anchor, or before it during prefill")

    def _reach(self, sequence: Sequence, rows: int) -> int:
        """The positions that it needs for that many more rows, and a block of drafts after them."""
        longest = len(sequence.request.prompt) + sequence.request.max_tokens
        return min(sequence.cached + rows, longest) + self.rounds.max_drafts + 1

    def _make_room(self, blocks: int = 1) -> None:
        """For every decoding sequence's next blocks. The newest requests give way, and are computed again."""
        rows, page = blocks * (self.rounds.max_drafts + 1), self.rounds.page_size
        ahead = rows + self.rounds.max_drafts + 1
        for sequence in [each for each in self.running.values() if each.cached + ahead > each.reserved]:
            while sequence.is_decoding and sequence.request in self.running:
                reach = self._reach(sequence, rows)
                if self.state.can_reserve({sequence: reach}):
                    self.state.reserve(sequence, reach)
                    sequence.reserved = -(-reach // page) * page
                    break
                self.cancel(newest := next(reversed(self.running)))
                self.waiting.appendleft(newest)
                self.totals.preemptions += 1

    def _admit(self) -> None:
        """Only as fast as prefill goes, so that a request finds the prefix of the one before it cached."""
        state, running = self.state, self.running
        while self.waiting and len(running) < self.rounds.max_sequences:
            if sum(each.prefill_left for each in running.values()) >= self.rounds.max_rows:
                return
            sequence = Sequence(request := self.waiting[0])
            self._policy.admit(sequence, self._expected_lengths())
            # The last row gives a token, and the cache keeps no logits to score a prompt with.
            first_needed = request.unscored.start if request.unscored else sequence.prefill_length - 1
            sequence.cached = state.match(sequence, first_needed)
            sequence.absorbed = state.open(sequence, sequence.cached)
            reach = self._reach(sequence, sequence.prefill_left)
            if not state.can_reserve({sequence: reach}, with_headroom=True):
                state.release(sequence)
                return
            state.reserve(sequence, reach)
            running[self.waiting.popleft()] = sequence
            if request.cached_tokens is None:
                request.cached_tokens = sequence.cached
                self.totals.prompt_tokens += len(request.prompt)
                self.totals.cached_tokens += sequence.cached

    def _expected_lengths(self) -> list[int]:
        """Of the running sequences, and of the waiting ones that there is room for."""
        next_up = islice(self.waiting, self.rounds.max_sequences - len(self.running))
        coming, free = [len(x.prompt) + len(x.token_ids) for x in next_up], self.state.free_positions
        fitting = max(sum(total <= free for total in accumulate(coming)), 1)
        return [max(each.cached, each.prefill_length) for each in self.running.values()] + coming[:fitting]

    def _batch(self) -> Batch:
        """Anchors and drafts of a fixed length get their rows first, then prefill, then adaptive drafts."""
        self._policy.begin_round(self.running.values())
        batch, adaptive, room = self._fixed_blocks(self.running.values(), 0)
        if adaptive:
            counts = self._policy.share(offers_of(adaptive), self.rounds.max_rows - room, room).tolist()
            batch += self._verify_blocks(zip(adaptive, counts, strict=True))
        return batch

    def _fixed_blocks(self, running: Iterable[Sequence], taken: int) -> tuple[Batch, list[Sequence], int]:
        """Beside `taken` rows of decoding. Also the adaptive sequences, and the room for their drafts."""
        most = self.rounds.max_rows
        prefilling, adaptive, fixed = list[Sequence](), list[Sequence](), list[Sequence]()
        for each in running:
            kind = adaptive if each.request.draft_tokens is None else fixed
            (kind if each.is_decoding else prefilling).append(each)
        batch, room = Batch(), most - taken - len(adaptive)
        for each in fixed:
            if (count := len(each.drafts.tokens)) < room:
                batch.append((each, self._verify_block(each, count)))
                room -= count + 1
        left = min(room, most // _PREFILL_SHARE) if batch or adaptive or taken else room
        scoring = 0
        for each in prefilling:
            count = min(left, self.state.prefill_stop(each) - each.cached)
            if each.request.unscored:
                count = min(count, self._scorable_rows() - scoring)
                scoring += count
            if count:
                batch.append((each, self._prefill_block(each, count)))
                left, room = left - count, room - count
        return batch, adaptive, room

    def _scorable_rows(self) -> int:
        """The rows of logits that prompts may take, after a full block for every other sequence."""
        rounds = self.rounds
        if rounds.max_scored == rounds.max_rows:
            return rounds.max_rows
        return rounds.max_scored - (rounds.max_drafts + 1) * sum(not each.unscored for each in self.running)

    def _prefill_block(self, sequence: Sequence, count: int) -> Block:
        request, start, scored = sequence.request, sequence.cached, int(count == sequence.prefill_left)
        block = Block(request, (), start, request.text(start, count), scored)
        self.state.locate(sequence, block)
        block.absorbed = sequence.absorbed
        block.watched = range(
            max(request.unscored.start - start, 0), min(request.unscored.stop - start, count)
        )
        self._policy.instruct(sequence, block)
        return block

    def _verify_blocks(self, counts: Iterable[tuple[Sequence, int]]) -> Batch:
        return [(each, self._verify_block(each, count)) for each, count in counts]

    def _verify_block(self, sequence: Sequence, count: int) -> Block:
        request, start = sequence.request, sequence.cached
        drafts, parents, chain = sequence.drafts.laid_out(count) if count else ([], None, 0)
        block = Block(request, (), start, [request.token_ids[-1], *drafts], count + 1, parents)
        block.offered = sequence.drafts
        self.state.locate(sequence, block)
        block.absorbed = min(sequence.absorbed, start + 1 + chain)
        self._policy.instruct(sequence, block, chain)
        return block

    def _with_masks(self, block: Block) -> bool:
        """False if the request's grammar failed, which ends it."""
        if block.scored and (grammar := block.request.grammar):
            drafts = block.tokens[len(block.tokens) - block.scored + 1 :]
            try:
                block.masks = grammar.masks(drafts, block.parents or range(-1, len(drafts)))
            except SpeccError as error:
                self._fail(block.request, str(error))
                return False
        return True

    def _within_grammar(self, block: Block, outcome: BlockResult) -> BlockResult:
        grammar = block.request.grammar
        return outcome.first(grammar.advance(outcome.committed)) if grammar else outcome

    def _fail(self, request: Request, error: str) -> None:
        request.error = error
        self.cancel(request)

    def _may_loop(self, batch: Batch) -> bool:
        """Only for chains of fixed lengths, and while the host has nothing to do between rounds."""
        return (
            self.rounds.looped_rounds > 1
            and len(batch) == len(self.running)
            and all(each.is_decoding for each in self.running.values())
            and all(
                x.draft_tokens and not (x.tree or x.grammar) and x.top_logprobs is None for x in self.running
            )
            and sum(block.draft_steps + 1 for _, block in batch) <= self.rounds.max_rows
            and self.state.can_reserve(self._looped_reaches(batch))
        )

    def _looped_reaches(self, batch: Batch) -> dict[Sequence, int]:
        rounds = self.rounds.looped_rounds
        return {each: self._reach(each, rounds * (block.draft_steps + 1)) for each, block in batch}

    def _loop(self, batch: Batch) -> None:
        for sequence, reach in self._looped_reaches(batch).items():
            self.state.reserve(sequence, reach)
        for (sequence, block), outcomes in zip(
            batch, self.rounds.loop([each for _, each in batch]), strict=True
        ):
            # As in `run`, a row with no valid token fails only once it is the anchor of a step.
            for outcome in [each for each in outcomes if each.committed] or outcomes:
                self._commit(sequence, block, outcome)
                block = replace(block, tokens=[*outcome.committed[-1:], *outcome.drafts.tokens])

    def _commit(self, sequence: Sequence, block: Block, outcome: BlockResult) -> None:
        request, committed, totals = sequence.request, outcome.committed, self.totals
        if block.watched:
            request.prompt_logprobs += outcome.prompt_logprobs
            if len(outcome.prompt_logprobs) < len(block.watched):
                self._fail(request, _NOT_FINITE.format(request.unscored.start))
                return
        if not request.max_tokens:
            outcome, committed = outcome.first(0), []
        elif block.scored and not committed:
            self._fail(request, _NOT_FINITE.format(block.start + len(block.tokens) - block.scored))
            return
        origins: list[int] = []
        if not sequence.is_decoding:
            sequence.cached += len(block.tokens)
            if committed and request.token_ids:  # after a pre-emption
                request.verifications.append(_NOTHING_DRAFTED)
        else:
            sequence.cached += len(committed)
            if len(block.tokens) > 1:
                origins = self._note_drafts(sequence, block, committed)
            else:
                request.verifications.append(_NOTHING_DRAFTED)
        sequence.absorbed, sequence.drafts = outcome.absorbed, outcome.drafts if committed else NO_DRAFTS
        if request.origins is not None:
            request.origins[len(request.token_ids) :] = origins + [0] * (len(committed) - len(origins))
        request.token_ids += committed
        request.logprobs += outcome.logprobs
        totals.generated_tokens += len(committed)
        self.state.commit(sequence)
        if committed and committed[-1] in request.end_ids:
            request.finish_reason = "stop"
        elif block.scored and not request.tokens_left:
            request.finish_reason = "length"
        if request.finish_reason:
            self.cancel(request)
        elif committed and request.grammar:
            self._policy.follow_grammar(sequence)

    def _note_drafts(self, sequence: Sequence, block: Block, committed: list[int]) -> list[int]:
        """Records a verification. Returns the origins of the accepted drafts, if anything needs them."""
        done, drafts = Verification.of(block.tokens[1:], block.parents, committed), sequence.drafts
        sequence.request.verifications.append(done)
        self.totals.drafted += len(done.drafted)
        self.totals.by_accepted[done.accepted] += 1
        if not done.accepted or (
            sequence.request.origins is None and not reduce(or_, drafts.origins) & RECYCLED
        ):
            return []
        origins = [drafts.origins[i] for i, is_right in drafts.judged(committed) if is_right][: done.accepted]
        for origin in origins:
            if origin & RECYCLED:
                self.totals.accepted_from_table += 1
        return origins
