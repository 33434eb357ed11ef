"""Splitting an answer into reasoning, content and calls."""

import pytest
from format_kit import events_of
from hypothesis import given, settings
from hypothesis import strategies as st

from specc.runtime.artifact.chat_format import ChatFormat
from specc.runtime.text.markup import MARKERS, NAMED_FORMATS
from specc.runtime.text.parsing import AnswerStart, Parser

CALL = '{"name": "f", "arguments": {"x": "</tool_call>"}}'
PARSED = [("call", "f"), ("arguments", '{"x": "</tool_call>"}')]
PIECES = st.lists(st.sampled_from([*MARKERS, CALL, CALL[:26], "<", "{", "}", '"', "\\", " ", "\n", "a"]))


def parser(place="open", calls="hermes"):
    return Parser(AnswerStart(ChatFormat(calls=NAMED_FORMATS[calls]), place), [{"name": "f"}])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" a <think>b", {}, [("content", " a <think>b")]),
        ("<think>\na</think>\n\nb", {}, [("reasoning", "a"), ("content", "b")]),
        ("a</thin", {"place": "reasoning"}, [("reasoning", "a</thin")]),
        (
            f"a<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            {},
            [("content", "a"), *PARSED, *PARSED],
        ),
        ('<tool_call>{"name": "g"}</tool_call>', {}, [("content", '<tool_call>{"name": "g"}</tool_call>')]),
        ('<tool_call>{"name": "f", "arg', {}, [("content", '<tool_call>{"name": "f", "arg')]),
        (f"<tool_call>{CALL[:36]}", {}, [("call", "f"), ("arguments", '{"x": "</')]),
        (f"<tool_call>{CALL}\n</tool", {}, PARSED),
        (
            f"<tool_call>{{f}}</tool_call><tool_call>{CALL}",
            {},
            [("content", "<tool_call>{f}</tool_call>"), *PARSED],
        ),
        (
            r'<tool_call>{"name": "f", "arguments": {"\"": "\\"}}</tool_call>a',
            {},
            [("call", "f"), ("arguments", r'{"\"": "\\"}'), ("content", "a")],
        ),
        (CALL.replace("arguments", "parameters"), {"calls": "llama"}, PARSED),
        ('{"a": 1}', {"calls": "llama"}, [("content", '{"a": 1}')]),
    ],
)
def test_known_answers_whole_and_a_character_at_a_time(text, options, expected):
    assert events_of(parser(**options), [text]) == events_of(parser(**options), text) == expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(PIECES, st.sampled_from(["open", "reasoning"]), st.sampled_from(list(NAMED_FORMATS)))
def test_where_the_pieces_end_changes_nothing_and_the_spans_are_the_content(pieces, place, calls):
    text, spanned = "".join(pieces), parser(place, calls)
    whole = events_of(parser(place, calls), [text])
    assert whole == events_of(parser(place, calls), pieces) == events_of(parser(place, calls), text)
    for piece in (*pieces, ""):
        content = [each for kind, each in spanned.push(piece, is_last=not piece) if kind == "content"]
        assert [text[each.start : each.stop] for each in spanned.content_spans] == content
