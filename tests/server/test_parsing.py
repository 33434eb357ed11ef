"""Splitting an answer, and wording a conversation."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specc.runtime.text.parsing import MARKERS, Parser

CALL = '{"name": "f", "arguments": {"x": "</tool_call>"}}'
INFINITE = '{"name": "f", "arguments": {"x": 1e999}}'
PARSED = "call", {"name": "f", "arguments": '{"x": "</tool_call>"}'}


def parsed(pieces, **options):
    parser = Parser(functions={"f"}, **options)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.push("", is_last=True)
    merged = []
    for kind, run in itertools.groupby(parts, lambda part: part[0]):
        values = [value for _, value in run]
        merged += [(kind, each) for each in (values if kind == "call" else ["".join(values)])]
    return merged


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" a <think>b", {}, [("content", " a <think>b")]),
        ("<think>\na</think>\n\nb", {}, [("reasoning", "a"), ("content", "b")]),
        ("a</thin", {"is_reasoning": True}, [("reasoning", "a</thin")]),
        (
            f"a<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            {},
            [("content", "a"), PARSED, PARSED],
        ),
        ('<tool_call>{"name": "g"}</tool_call>', {}, [("content", '<tool_call>{"name": "g"}</tool_call>')]),
        ('<tool_call>{"name": "f", "arg', {}, [("content", '<tool_call>{"name": "f", "arg')]),
        (
            f"<tool_call>{{f}}</tool_call><tool_call>{CALL}",
            {},
            [("content", "<tool_call>{f}</tool_call>"), PARSED],
        ),
        (
            r'<tool_call>{"name": "f", "arguments": {"\"": "\\"}}</tool_call>a',
            {},
            [("call", {"name": "f", "arguments": r'{"\"": "\\"}'}), ("content", "a")],
        ),
        (INFINITE, {"tool_format": "llama"}, [("content", INFINITE)]),
        (CALL.replace("arguments", "parameters"), {"tool_format": "llama"}, [PARSED]),
        ('{"a": 1}', {"tool_format": "llama"}, [("content", '{"a": 1}')]),
    ],
)
def test_known_answers_whole_and_a_character_at_a_time(text, options, expected):
    assert parsed([text], **options) == parsed(text, **options) == expected


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*MARKERS, CALL, "<", "{", '"', "\\", " ", "\n", "a"])),
    st.booleans(),
    st.sampled_from(["hermes", "llama"]),
)
def test_where_the_pieces_end_changes_nothing(pieces, is_reasoning, tool_format):
    text, options = "".join(pieces), {"is_reasoning": is_reasoning, "tool_format": tool_format}
    assert parsed([text], **options) == parsed(pieces, **options) == parsed(text, **options)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.sampled_from([*MARKERS, CALL, "<", "{", " ", "a", "b"])), st.sampled_from(["hermes", "llama"])
)
def test_the_spans_are_where_the_content_lies(pieces, tool_format):
    parser, text = Parser(False, {"f"}, tool_format), "".join(pieces)
    for piece in (*pieces, ""):
        content = [each for kind, each in parser.push(piece, is_last=not piece) if kind == "content"]
        assert [text[each.start : each.stop] for each in parser.content_spans] == content
