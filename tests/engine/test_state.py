"""The engine's books, audited after every step of random histories, over a stand-in for the program."""

import random

import pytest

from specc.runtime.artifact.plan import DrafterTraits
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

    def __init__(self, pages, seed=0, reads_states=False):
        self.memory, self.pages, self.drafter = self, pages, DrafterTraits(3, reads_states=reads_states)
        self.slots, self.chooser = {}, random.Random(seed)

    def run(self, blocks):
        assert len(blocks) <= self.max_sequences and sum(len(x.tokens) for x in blocks) <= self.max_rows
        return list(map(self.result, blocks))

    def result(self, block):
        def slot(position):
            return block.pages[position // self.page_size], position % self.page_size

        text = block.request.text(0, block.start)
        assert all(self.slots[slot(i)] == text[: i + 1] for i in range(block.start))
        text, committed = text + list(block.tokens), []
        self.slots |= {slot(i): text[: i + 1] for i in range(block.start, len(text))}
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


@pytest.mark.parametrize("seed", range(24))
def test_any_history_balances_the_books_and_reads_only_its_own_state(seed):
    chooser, pages = random.Random(seed), 12 + seed % 3 * 4
    engine = Engine(SlotProgram(pages, seed, bool(seed % 2)), idle_pages=[0, 3, 8, pages][seed // 6])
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
    assert engine.totals.preemptions and bool(engine.totals.cached_tokens) == (seed >= 6)
    assert all(each.token_ids == answer(each.prompt, len(each.token_ids)) for each in requests)


def swap_shared_pages(engine, sequence):
    pages = engine.state.indices(sequence)
    pages[0], pages[1] = pages[1], pages[0]


@pytest.mark.parametrize(
    ("fault", "invariant"),
    [
        (lambda engine, _: engine.state.pool.take(), "counts its holders"),
        (lambda engine, x: engine.state.pool.give_back(engine.state.indices(x)[-1:]), "counts its holders"),
        (lambda engine, _: engine.state.pool._returned.append(0), "either held, idle or free"),
        (lambda engine, _: engine.state.pool._published.popitem(), "pages and keys pair off"),
        (lambda engine, x: engine.state.pool.publish(engine.state.indices(x)[-1], b"", True), "is private"),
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


def test_pages_go_out_lowest_first():
    pool = PagePool(4)
    assert [pool.take() for _ in range(3)] == [0, 1, 2]
    pool.give_back([2, 0])
    assert [pool.take() for _ in range(3)] == [0, 2, 3]
