"""A grammar's forced tokens are drafted and its forbidden ones are not, and no output changes."""

import json

import pytest

from specc.runtime.options import parse_options
from specc.runtime.speculation.drafts import CHAIN, FORCED, Drafts
from specc.runtime.speculation.guided import guided
from specc.runtime.text.turns import TurnMaker

FIELDS = {
    "temperature": {"enum": ["cold", "cool", "hot"]},
    "observation": {"type": "string", "maxLength": 9},
    "is_raining": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


@pytest.fixture(scope="module")
def ask(local):
    maker = TurnMaker(local._encoder)

    def request(**options):
        parsed = parse_options({"json_schema": SCHEMA, "raw": True} | options, local._encoder.limits)
        return maker.turn("Weather:", parsed).generations()[0].request

    return request


def finished(local, *requests):
    for request in requests:
        request.origins = []
        local._engine.submit(request)
    while local._engine.step():
        local._engine.check_integrity()
    return requests


@pytest.mark.parametrize("seed", range(3))
def test_forced_tokens_are_accepted_drafts_and_change_nothing(local, ask, seed):
    shapes = [(0, False), (1, False), (4, False), (9, True), ("auto", True), ("auto", False)]
    options = {"temperature": seed / 2, "seed": seed, "logprobs": True}
    plain, *others = finished(local, *(ask(draft_tokens=n, tree=tree, **options) for n, tree in shapes))
    assert list(json.loads(bytes(plain.token_ids[:-1]))) == list(FIELDS) and not any(plain.origins)
    for request, (count, tree) in zip(others, shapes[1:], strict=True):
        assert (request.token_ids, request.logprobs) == (plain.token_ids, plain.logprobs)
        assert tree or not any(each.parents for each in request.verifications)
        if count != "auto":  # which follows the clock
            assert max(len(each.drafted) for each in request.verifications) == count
            start = bytes(request.token_ids[:-1]).index(b"observation")
            assert sum(bool(each & FORCED) for each in request.origins[start : start + 11]) >= 11 // 2


def test_drafts_are_revised_along_every_branch(ask):
    grammar = ask().grammar
    grammar.advance(b'{"temperature": "')
    #           c    o    x    h    z    o (after z)
    parents, chances = [-1, 0, 1, -1, -1, 4], [0.6, 0.2, 0.9, 0.3, 0.1, 0.9]
    drafts = Drafts(list(b"coxhzo"), parents, chances, [CHAIN] * 3 + [4] * 3)

    tree = guided(drafts, grammar, 5, True, 0.0)
    assert (bytes(tree.tokens), tree.parents) == (b"cohot", [-1, 0, -1, 2, 3])
    assert tree.origins == [CHAIN, CHAIN | FORCED, 4, FORCED, FORCED]
    assert tree.survivals() == [0.6, 0.6, 0.3, 0.3, 0.3]
    assert bytes(guided(drafts, grammar, 5, False, 0.0).tokens) == b"co"
    assert bytes(guided(drafts, grammar, 5, True, 0.5).tokens) == b"coh"
