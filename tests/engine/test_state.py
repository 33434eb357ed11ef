"""The engine's books, audited after every step of random histories, over a stand-in for the program."""

import random
from types import SimpleNamespace

import pytest

from specc.runtime.artifact.plan import DrafterTraits, pages_for_window
from specc.runtime.engine.engine import Engine
from specc.runtime.engine.pages import PagePool
from specc.runtime.engine.request import Request
from specc.runtime.engine.rounds import BlockResult
from specc.runtime.engine.state import IntegrityError
from specc.runtime.speculation.drafts import CHAIN, Drafts


def next_token(text):
    return (sum(text) + len(text)) % 3


class SlotProgram:
    """Stands for `Rounds`. A slot holds the text that led to it, so a stale or foreign one is noticed."""

    page_size, max_rows, max_sequences, max_drafts, looped_rounds = 4, 12, 4, 3, 1
    seconds, drafting_seconds = 1.0, 0.0

    plan = SimpleNamespace(page_bytes=1, slot_bytes=1, window_page_bytes=1, window=6)
    plan.window_pages_per_sequence = pages_for_window(plan.window, page_size, max_rows, max_drafts)

    def __init__(self, pages, seed=0, reads_states=False, slots=0, window_pages=0):
        self.window_pages, self.window_entries = window_pages, {}
        self.memory, self.pages, self.drafter = self, pages, DrafterTraits(3, reads_states=reads_states)
        self.entries, self.chooser, self.slots, self.recurrent = {}, random.Random(seed), slots, {}

    def run(self, blocks):
        assert len(blocks) <= self.max_sequences and sum(len(x.tokens) for x in blocks) <= self.max_rows
        if self.slots:
            self.advance_slots(blocks)
        if self.window_pages:
            self.slide_windows(blocks)
        return list(map(self.result, blocks))

    def slide_windows(self, blocks):
        """All write before any reads, as in a layer."""

        def slot(block, position):
            page = block.window_pages[position // self.page_size]
            assert 0 < page < self.window_pages
            return page, position % self.page_size

        texts = [block.request.text(0, block.start) + list(block.tokens) for block in blocks]
        for block, text in zip(blocks, texts, strict=True):
            self.window_entries |= {slot(block, i): text[: i + 1] for i in range(block.start, len(text))}
        for block, text in zip(blocks, texts, strict=True):
            seen = range(max(block.start - self.plan.window, 0), len(text))
            assert all(self.window_entries[slot(block, i)] == text[: i + 1] for i in seen)

    def advance_slots(self, blocks):
        """A recurrent slot holds the text up to its anchor, and then its drafts, right or wrong."""
        for block in blocks:
            (source, destination), text = block.slots, block.request.text(0, block.start)
            others = [slot for each in blocks if each is not block for slot in each.slots]
            assert 0 < destination < self.slots and destination not in others
            if block.start:
                kept, held = self.recurrent[source]
                assert kept <= block.start and held[: block.start] == text
            text += block.tokens
            self.recurrent[destination] = len(text) - max(block.scored - 1, 0), text

    def result(self, block):
        def slot(position):
            return block.pages[position // self.page_size], position % self.page_size

        text = block.request.text(0, block.start)
        assert all(self.entries[slot(i)] == text[: i + 1] for i in range(block.start))
        text, committed = text + list(block.tokens), []
        self.entries |= {slot(i): text[: i + 1] for i in range(block.start, len(text))}
        first = len(text) - block.scored + 1
        while len(committed) < min(block.scored, block.request.tokens_left):
            committed.append(next_token(text[: first + len(committed)]))
            if committed != text[first : first + len(committed)]:
                break
        steps = max(block.draft_steps, 0) * bool(committed)
        slot(first + len(committed) + steps - 2)  # the drafter writes this far
        tokens = self.chooser.choices(range(3), k=steps)
        drafts = Drafts(tokens, list(range(-1, steps - 1)), [0.5] * steps, [CHAIN] * steps)
        absorbed = first + len(committed) - 1 if block.draft_steps >= 0 else block.absorbed
        return BlockResult(committed, [], absorbed, steps, drafts)


def answer(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(next_token(text))
    return text[len(prompt) :]


@pytest.mark.parametrize(
    ("seed", "slots", "window_pages"),
    [
        *((seed, 0, 0) for seed in range(24)),
        *((*each, 0) for each in ((0, 5), (13, 9), (18, 5), (20, 20), (21, 7), (23, 3))),
        *((2, 0, 12), (8, 0, 7), (14, 0, 14), (20, 0, 30), (23, 9, 16)),
    ],
)
def test_any_history_balances_the_books_and_reads_only_its_own_state(seed, slots, window_pages):
    chooser, pages = random.Random(seed), 12 + seed % 3 * 4
    program = SlotProgram(pages, seed, bool(seed % 2), slots, window_pages)
    engine = Engine(program, idle_pages=[0, 3, 8, pages][seed // 6])
    stem, requests = chooser.choices(range(3), k=20), []
    for _ in range(800):
        if (event := chooser.random()) < 0.25 and len(engine.waiting) < 4:
            prompt = stem[: chooser.randint(0, 20)] + chooser.choices(range(3), k=chooser.randint(1, 3))
            drafts = chooser.choice([0, 1, 3, None])
            requests.append(Request(prompt, chooser.randint(1, 44 - len(prompt)), draft_tokens=drafts))
            engine.submit(requests[-1])
        elif event < 0.29 and requests:
            engine.cancel(chooser.choice(requests[-6:]))
        elif event < 0.3:
            engine.state.forget_prefixes()
        else:
            assert engine.step() or not (engine.running or engine.waiting)
        engine.check_integrity()
    while engine.step():
        engine.check_integrity()
    assert engine.state.free_positions == engine.state.max_positions
    if slots != 3 and window_pages != 7:  # the fewest, which leave room for little else
        assert engine.totals.preemptions and bool(engine.totals.cached_tokens) == (seed >= 6)
    assert all(each.token_ids == answer(each.prompt, len(each.token_ids)) for each in requests)


def pages_of(engine, sequence):
    return engine.state._holdings[sequence].pages


def swap_shared_pages(engine, sequence):
    pages = pages_of(engine, sequence)
    pages[0], pages[1] = pages[1], pages[0]


@pytest.mark.parametrize(
    ("fault", "invariant"),
    [
        (lambda engine, _: engine.state.pool.take(), "counts its holders"),
        (lambda engine, x: engine.state.pool.give_back(pages_of(engine, x)[-1:]), "counts its holders"),
        (lambda engine, _: engine.state.pool._returned.append(0), "either held, idle or free"),
        (lambda engine, _: engine.state.pool._published.popitem(), "pages and keys pair off"),
        (lambda engine, x: engine.state.pool.publish(pages_of(engine, x)[-1], b"", True), "is private"),
        (swap_shared_pages, "published for the text"),
        (lambda engine, x: engine.running.pop(x.request), "just the running sequences"),
        (lambda engine, x: engine.waiting.append(x.request), "either running or waiting"),
        (lambda _, x: x.request.token_ids.append(0), "ends at the anchor"),
    ],
)
def test_the_audit_names_a_fault(fault, invariant):
    engine = Engine(SlotProgram(12), idle_pages=12)
    engine.submit(request := Request([0, 1, 2] * 3, 20, draft_tokens=1))
    engine.step()
    engine.check_integrity()
    fault(engine, engine.running[request])
    with pytest.raises(IntegrityError, match=invariant):
        engine.check_integrity()


def tenancy(engine, sequence):
    return engine.state.kinds[1]._tenancies[sequence]


@pytest.mark.parametrize(
    ("fault", "invariant"),
    [
        (lambda engine, _: engine.state.kinds[1].pool.take(), "counts its holders"),
        (
            lambda engine, x: engine.state.kinds[1].pool.publish(tenancy(engine, x).slot, b"", True),
            "is private",
        ),
        (lambda engine, x: setattr(tenancy(engine, x), "position", 3), "followed every commit"),
        (lambda engine, x: setattr(tenancy(engine, x), "has_drafter", False), "published for the text"),
    ],
)
def test_the_audit_names_a_fault_in_recurrent_state(fault, invariant):
    engine = Engine(SlotProgram(12, slots=5), idle_pages=12)
    engine.submit(request := Request([0, 1, 2] * 6, 20, draft_tokens=1))
    engine.step()
    engine.check_integrity()
    fault(engine, engine.running[request])
    with pytest.raises(IntegrityError, match=invariant):
        engine.check_integrity()


def hits(engine, *prompts, max_tokens=1):
    """Each prompt's cached tokens, one after the other."""
    requests = [Request(prompt, max_tokens, draft_tokens=3) for prompt in prompts]
    for request in requests:
        engine.submit(request)
        while engine.step():
            engine.check_integrity()
        assert request.token_ids == answer(request.prompt, max_tokens)
    return [each.cached_tokens for each in requests]


@pytest.mark.parametrize("reads_states", [False, True])
def test_a_chat_s_next_turn_is_a_hit_on_a_hybrid(reads_states):
    engine = Engine(SlotProgram(99, reads_states=reads_states, slots=6), idle_pages=99)
    prompt = random.Random(0).choices(range(3), k=41)
    continued = [*prompt, *answer(prompt, 30), 1, 1]
    rewritten = [*prompt[:-4], *[7] * 9]  # as by a template that drops the reasoning
    assert hits(engine, prompt, continued, rewritten, max_tokens=30) == [0, 68, 32]


def test_a_checkpoint_is_left_where_two_prompts_part():
    engine, system = Engine(SlotProgram(99, slots=9), idle_pages=99), [0, 1, 2] * 10
    assert hits(engine, *([*system, *[question] * 20] for question in (5, 6, 7))) == [0, 0, 28]


def test_a_long_text_takes_the_pages_of_one_window():
    engine = Engine(SlotProgram(99, window_pages=99))
    hits(engine, random.Random(0).choices(range(3), k=200), max_tokens=100)
    used = {page for page, _ in engine.rounds.window_entries}
    assert len(used) <= SlotProgram.plan.window_pages_per_sequence


def test_the_windows_that_later_prompts_start_from_outlast_a_long_text():
    engine, chooser = Engine(SlotProgram(999, window_pages=24), idle_pages=999), random.Random(0)
    system, question, other = (chooser.choices(range(3), k=count) for count in (150, 51, 300))
    prompt = [*system, *question]
    continued, rewritten = [*prompt, *answer(prompt, 30), 1, 1], [*prompt[:-4], *[7] * 9]
    assert hits(engine, prompt, other, continued, rewritten, max_tokens=30) == [0, 0, 228, 196]
    assert hits(engine, *([*system, *[each] * 40] for each in (5, 6)))[1] == 148


@pytest.mark.parametrize(
    ("change", "invariant"),
    [
        ({"first": 0}, "counts its holders"),
        ({"claim": 99}, "the claims fit"),
        ({"claim": 1}, "no more than its claim"),
        ({"has_drafter": False}, "published for the text"),
    ],
)
def test_the_audit_names_a_fault_in_a_window(change, invariant):
    engine = Engine(SlotProgram(12, window_pages=12), idle_pages=12)
    engine.submit(request := Request([0, 1, 2] * 6, 20, draft_tokens=1))
    engine.step()
    engine.check_integrity()
    vars(engine.state.kinds[1]._holdings[engine.running[request]]).update(change)
    with pytest.raises(IntegrityError, match=invariant):
        engine.check_integrity()


def test_pages_go_out_lowest_first():
    pool = PagePool(4)
    assert [pool.take() for _ in range(3)] == [0, 1, 2]
    pool.give_back([2, 0])
    assert [pool.take() for _ in range(3)] == [0, 2, 3]
