"""A schema fails at the same token whatever is drafted, and none ends the process."""

import random
import string

import pytest
from scripted import EOS, byte_tokenizer

from specc.runtime.errors import SpeccError
from specc.runtime.options import Limits
from specc.runtime.text.argument_grammar import json_rule
from specc.runtime.text.grammar import Constraint, Phases, Vocabulary
from specc.runtime.text.grammar_limits import MAX_PATTERN_LENGTH
from specc.runtime.text.tokenizer import Tokenizer


def vocabulary_of(count, lengths):
    """Bytes, and random words. The more that they vary, the more fuel a mask takes."""
    draw = random.Random(0)
    words = {"".join(draw.choices(string.ascii_lowercase, k=draw.randint(*lengths))) for _ in range(count)}
    tokenizer = Tokenizer(byte_tokenizer(sorted(each.encode() for each in words)))
    return Vocabulary(tokenizer, Limits(EOS + 1 + len(words), 4096, 7, 15, (EOS,), has_tokenizer=True))


@pytest.fixture(scope="module")
def vocabulary():
    return vocabulary_of(0, ())


def matchers_of(vocabulary, schema):
    return vocabulary.matchers(f"start: {json_rule(schema)}", 2)


def chain(length, link):
    """Each definition is `link` of a reference to the next."""
    references = [{"$ref": f"#/$defs/{i}"} for i in range(length + 1)]
    definitions = {str(i): link(each) for i, each in enumerate(references[1:])}
    return references[0] | {"$defs": definitions | {str(length): {"type": "integer"}}}


@pytest.mark.parametrize(
    ("words", "lengths", "letters", "fails"),
    [
        (1500, (12, 20), b"abcnop", True),
        (1500, (12, 20), b"nop", False),  # but the rejected drafts run out
        pytest.param(6000, (8, 12), b"abcnop", False, marks=pytest.mark.slow),  # if each mask warms the cache
    ],
)
def test_a_schema_runs_out_of_fuel_at_the_same_token_whatever_is_drafted(words, lengths, letters, fails):
    vocabulary, text = vocabulary_of(words, lengths), [ord('"'), *random.Random(0).choices(letters, k=40)]

    def failure(right, wrong):
        matchers = matchers_of(vocabulary, {"type": "string", "pattern": "[a-m].{20}z"})
        constraint, done = Constraint(vocabulary, *matchers, Phases()), 0
        while done < len(text):
            drafts = [*text[done : done + right], *wrong]
            try:
                constraint.masks(drafts, range(-1, len(drafts)))
            except SpeccError:
                return done
            done += constraint.advance(text[done : done + right + 1])
        return None

    plain = failure(0, b"")
    assert bool(plain) == fails and failure(7, b"") == failure(2, b"dqdqddq") == plain


def test_only_the_tokens_that_the_output_s_own_matcher_allows_stand(vocabulary):
    """Here the drafts' matcher allows more, as it does when only the other has run out of fuel."""
    own, scout = (matchers_of(vocabulary, {"type": kind})[0] for kind in ("integer", "number"))
    constraint = Constraint(vocabulary, own, scout, Phases())
    assert len(constraint.masks(b"12.5", range(-1, 4))) == 5 and constraint.advance(b"12.5") == 2


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(2500, lambda x: x), "too deep"),
        ({"type": "string", "pattern": "a" * (MAX_PATTERN_LENGTH + 1)}, "pattern is over"),
        ({"anyOf": [{"patternProperties": {"a" * (MAX_PATTERN_LENGTH + 1): {}}}]}, "pattern is over"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (chain(1500, lambda x: {"properties": {"a": x}}), "too deep"),
                (chain(40, lambda x: {"properties": dict.fromkeys("ab", x | {"type": "object"})}), "512 MiB"),
                ({"patternProperties": {f"^{i}x": {} for i in range(7000)}}, "2 s"),
            ]
        ),
    ],
)
def test_a_dangerous_schema_is_refused_and_the_next_is_compiled(vocabulary, schema, cause):
    with pytest.raises(SpeccError, match=cause):
        matchers_of(vocabulary, schema)
    assert len(matchers_of(vocabulary, chain(100, lambda x: x) | {"title": str(id(schema))})) == 2
