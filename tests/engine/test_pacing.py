"""The choice of draft length, on a simulated machine."""

import random

import pytest
from random_drafters import drafter_of, small_target

import specc
from specc.runtime.pacing import Account, Pacer
from specc.runtime.request import Request


def speedup(acceptance, confidence, step_cost, row_cost, fixed=None, most=7):
    """Tokens for each plain round's worth of time."""
    chooser, pacer, account = random.Random(0), Pacer(), Account()
    drafts, tokens, seconds = [], 0, 0.0
    for _ in range(3000):
        verified = len(drafts) if fixed is not None else pacer.worth_verifying(drafts)
        foreseen = next(i for i in range(most + 1) if i == len(drafts) or chooser.random() > acceptance)
        accepted, judged = min(foreseen, verified), drafts[: min(foreseen, verified) + 1]
        steps = fixed
        if fixed is None:
            least = pacer.min_survival()
            steps = (
                0
                if account.paused_for
                else next(i for i in range(1, most + 1) if i == most or confidence**i < least)
            )
        drafts = [confidence] * steps
        verifying, drafting = (1 + row_cost * verified) * chooser.uniform(0.9, 1.1), step_cost * steps
        pacer.time_round(verified + 1, steps, accepted + 1, verifying, drafting)
        pacer.calibrate(judged, foreseen)
        pacer.settle(account, verified, accepted, drafting)
        tokens, seconds = tokens + accepted + 1, seconds + verifying + drafting
    return tokens / seconds


@pytest.mark.parametrize(
    "machine",
    [(0.75, 0.6, 0.08, 0.015), (0.9, 0.5, 0.02, 0.02), (0.6, 0.9, 0.2, 0.05), (0.5, 0.5, 0.0, 0.2)],
)
def test_auto_is_near_the_best_fixed_length(machine):
    assert speedup(*machine) > 0.93 * max(speedup(*machine, fixed=count) for count in range(8))


@pytest.mark.parametrize("machine", [(0.0, 0.9, 0.1, 0.05), (0.02, 0.1, 0.3, 0.02), (0.9, 0.9, 1.2, 0.05)])
def test_a_drafter_that_does_not_pay_costs_little(machine):
    assert speedup(*machine, fixed=3) < 0.8
    assert speedup(*machine) > 0.96


def test_a_block_drafter_is_asked_for_a_little_more_than_was_just_verified(no_probe, monkeypatch):
    counts = iter([0, 1, 3, 4, 6])
    monkeypatch.setattr(Pacer, "worth_verifying", lambda *_: next(counts))
    monkeypatch.setattr(Pacer, "settle", lambda *_: None)
    monkeypatch.setattr(Pacer, "min_survival", lambda _: 0.0)
    with specc.compile(small_target(), draft=drafter_of("peagle"), backend="torch") as model:
        model._engine.submit(Request([3, 4], 30))
        assert [model._engine.step()[0].draft_steps for _ in range(6)] == [7, 2, 3, 5, 6, 7]
