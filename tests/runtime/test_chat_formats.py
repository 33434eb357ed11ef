"""Formats found in templates, and the grammar and the parser that they drive."""

import json
import random
from functools import cache

import numpy as np
import pydantic
import pytest
from format_kit import QUESTION, SPECIAL, TEMPLATES, Chats, events_of, meaning

from specc.runtime.artifact.chat_format import ChatFormat
from specc.runtime.artifact.records import from_json, to_json
from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.text.format_finder import with_response_template
from specc.runtime.text.markup import HERMES, summary, written


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    name: str
    near: list["Place"] = []


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    city: str
    days: int = pydantic.Field(1, ge=1, le=9)
    note: str | None = None
    is_alone: bool = False
    place: Place | None = None


TOOLS = [{"name": "trip", "parameters": Trip.model_json_schema()}, {"name": "rest"}]
ARGUMENTS = {"days": 2, "note": None, "place": {"name": "a:b"}, "city": ' 1 "é"\n', "is_alone": True}
SCHEMA = {"type": "object", "properties": {"name": {"type": "integer"}}, "required": ["name"]}
EACH = pytest.mark.parametrize("name", TEMPLATES)


@cache
def chats_of(name, is_special=True):
    return Chats(TEMPLATES[name], SPECIAL * is_special)


def call(name, arguments, function="trip"):
    return written([(function, arguments)], chats_of(name).maker.format.calls)


def thinking(name, thought):
    chat = chats_of(name).maker.format
    return chat.reasoning.opening + thought + chat.reasoning.closing, chat.content_opening


@pytest.mark.parametrize(
    ("name", "reasoning", "calls"),
    [
        ("json", "<mind>...</mind>", '<use>{"tool": "NAME", "with": {"KEY": "TEXT"}}</use>'),
        ("xml", "<mind>...</mind>", "<use name=NAME><arg KEY>TEXT</arg></use>"),
        ("quoted", "<mind>...</mind>", "<use>NAME{KEY:<q>TEXT<q>}</use>"),
        ("python", "<mind>...</mind>", '<use>NAME(KEY="TEXT")</use>'),
        (
            "channel",
            "<|on|>aside<|says|>...<|over|><|from|>assistant",
            'to=NAME<|on|>work json<|says|>{"KEY": "TEXT"}',
        ),
    ],
)
def test_the_format_is_found_and_survives_the_manifest(name, reasoning, calls):
    found = chats_of(name).maker.format
    assert summary(found) == [("Reasoning", reasoning), ("Tool calls", calls)]
    assert from_json(ChatFormat, json.loads(to_json(found))) == found and not chats_of(name).maker.notice


@EACH
@pytest.mark.parametrize("is_special", [True, False])
def test_arguments_come_in_any_order_once_each_and_stream(name, is_special):
    chats, text = chats_of(name, is_special), thinking(name, "Hm.")[0] + call(name, ARGUMENTS)
    for choice in ("auto", "required"):
        assert chats.refused_at(text, tools=TOOLS, tool_choice=choice) is None
    assert chats.refused_at(text, tools=TOOLS, tool_choice="none") is not None
    for wrong in ({"days": 2}, {"city": "a", "x": 1}, {"city": "a", "days": 10}):
        assert chats.refused_at(call(name, wrong), tools=TOOLS) is not None
    assert chats.refused_at(call(name, {"city": "a", "note": "b"}).replace("note", "city"), tools=TOOLS)
    shown = chats.shown(text, tools=TOOLS)
    assert meaning(events_of(chats.turn(tools=TOOLS).parser(), shown)) == ("Hm.", "", [("trip", ARGUMENTS)])
    so_far = chats.turn(tools=TOOLS).parser().push(shown[: shown.index("é") + 1])
    assert so_far[-1][0] == "arguments" and so_far[-1][1].endswith("é")


@EACH
def test_whatever_the_grammar_allows_is_parsed_into_valid_arguments(name):
    chats, draw, whole = chats_of(name, name != "xml"), random.Random(0), 0
    weights = np.ones(chats.limits.vocabulary)
    weights[list(b'"<>/arg,]}\\\n')], weights[128:256], weights[256:] = 30, 0.05, 100
    turn = chats.turn(tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    for generation in turn.generations(8):
        grammar, ids = generation.request.grammar, chats.ids(thinking(name, "")[0])
        grammar.advance(ids)
        while ids[-1] not in chats.limits.end_ids and len(ids) < 400:
            allowed = np.unpackbits(grammar.masks([], [-1])[0], bitorder="little")[: len(weights)] * weights
            if (
                name == "xml" and allowed[1] and draw.random() < 0.2
            ):  # bare text, which chance would never end
                ids += (closing := list(b"</arg>"))[: grammar.advance(closing)]
                continue
            ids += draw.choices(range(len(weights)), allowed)
            assert grammar.advance(ids[-1:]) == 1
        generation.request.token_ids = ids
        generation.read(len(ids), "stop" if len(ids) < 400 else "length")
        if len(ids) < 400:
            result, whole = turn.parsed(generation), whole + 1
            assert (result.content, len(result.tool_calls)) == ("", 1), result.text
            Trip.model_validate(result.tool_calls[0].arguments)
    assert whole >= 4


@pytest.mark.parametrize("is_strict", [False, True])
def test_json_may_be_indented_only_where_the_template_indents_it(is_strict):
    chats = Chats(TEMPLATES["json"].replace("arguments | tojson", "arguments | tojson(indent=2)"))
    arguments = {"city": "a", "days": 2, "place": {"name": "b", "near": [{"name": "c", "near": []}]}}
    text = call("json", {}).replace("{}", json.dumps(arguments, indent=2))
    options = {"tools": [TOOLS[0] | {"strict": is_strict}]}
    assert chats.refused_at(text, **options) is chats.refused_at(call("json", arguments), **options) is None
    assert chats.refused_at(text.replace("\n", "\n" * 9), **options).startswith("\n")
    assert chats_of("json").refused_at(text, **options).startswith("\n")
    assert meaning(events_of(chats.turn(**options).parser(), text)) == ("", "", [("trip", arguments)])


def test_tools_may_be_wanted_as_the_text_of_a_variable():
    chats = Chats(
        TEMPLATES["json"].replace("{% if tools %}{{ tools | tojson }}{% endif %}", "{{ '#' + functions }}")
    )
    assert chats.prompt().startswith("#[]<")
    assert chats.prompt(tools=TOOLS[1:]).startswith('#[{"name": "rest"}]<')


def test_a_channel_s_recipient_may_follow_its_name():
    chats, text = chats_of("channel"), "<|on|>work to=rest json<|says|>{}"
    assert chats.refused_at(text, tools=TOOLS) is None and chats.refused_at(text[:-1] + '"x"', tools=TOOLS)
    assert meaning(events_of(chats.turn(tools=TOOLS).parser(), text)) == ("", "", [("rest", {})])


def test_a_token_may_run_past_the_marker_that_starts_the_grammar():
    chats = Chats(TEMPLATES["json"], words=['>{"', ">4"])
    assert chats.refused_at("Yes." + call("json", {"city": "a"}), tools=TOOLS) is None
    assert chats.refused_at("Yes." + call("json", {"town": "a"}), tools=TOOLS).startswith("town")
    assert chats.refused_at("<mind>a</mind>42", regex="42") is None


@pytest.mark.parametrize("name", ["json", "channel"])
@pytest.mark.parametrize(
    ("rule", "right", "wrong"),
    [
        ({"json_schema": SCHEMA}, '{"name": 1}', '{"name": "a"}'),
        ({"regex": r"\d+/[a-c]"}, "12/b", "12/d"),
        ({"choices": ["yes", "yes, très"]}, "yes, très", "yes,"),
    ],
)
def test_an_output_rule_holds_for_the_content_and_not_for_reasoning(name, rule, right, wrong):
    chats, (thought, opening) = chats_of(name), thinking(name, "Anything.")
    for before in (opening, thought + opening):
        assert chats.refused_at(before + right, **rule) is None
        assert chats.refused_at(before + wrong, **rule) is not None
    assert meaning(events_of(chats.turn(**rule).parser(), thought + opening + right)) == (
        "Anything.",
        right,
        [],
    )
    assert chats.refused_at(call(name, {}, "rest"), tools=TOOLS, **rule) is None


@pytest.mark.parametrize("name", ["json", "channel"])
@pytest.mark.parametrize(
    "more", [{}, {"regex": "Yes"}, {"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}]
)
def test_reasoning_is_closed_at_its_budget(name, more):
    chats, options = chats_of(name), more | {"thinking_token_budget": 3}
    for thought in ("", "a", "abc"):
        assert chats.refused_at("".join(thinking(name, thought)) + "Yes", **options) is None
    assert chats.refused_at("".join(thinking(name, "abcd")) + "Yes", **options).startswith("d")
    assert chats.refused_at(thinking(name, "")[1] + "Yes", **options) is None


def test_a_call_that_is_bare_json_does_not_rule_out_a_schema():
    chats, options = Chats(TEMPLATES["json"], tool_format="llama"), {"tools": TOOLS, "json_schema": SCHEMA}
    for text in ('{"name": 1}', '{"name": "rest", "parameters": {}}'):
        assert chats.refused_at(text, **options) is None


@pytest.mark.parametrize("name", ["json", "channel"])
def test_stop_strings_follow_the_format_s_reasoning(name):
    thought, opening = thinking(name, "a pear")
    assert chats_of(name).shown(f"{thought}{opening}One pear.", stop="p") == f"{thought}{opening}One "


@pytest.mark.parametrize(
    "odd", [{"pattern": r"(?=a)\bb"}, {"type": "integer", "maximum": 2**63 - 1, "minimum": -(2**63)}]
)
def test_a_tool_that_cannot_be_enforced_is_relaxed_or_if_strict_named(odd):
    chats, parameters = chats_of("json"), {"properties": {"pattern": {"type": "string"} | odd}}
    tools = [*TOOLS, {"name": "odd", "parameters": parameters}, {"name": "last"}]
    assert chats.refused_at(call("json", ARGUMENTS), tools=tools) is None
    assert chats.refused_at(call("json", {"pattern": []}, "odd"), tools=tools).startswith("[]")
    tools[2]["strict"] = True
    with pytest.raises(SpeccError, match="the tool odd cannot be enforced"):
        chats.refused_at("", tools=tools)


def test_a_hidden_special_token_may_open_the_content():
    source = TEMPLATES["json"].replace(
        "{% endif %}{{ m.content }}", "{% endif %}{{ m.content and '<r>' + m.content + '</r>' }}"
    )
    chats = Chats(source, ["<r>", "</r>"])
    assert chats.refused_at("<r>yes</r>", choices=["yes"]) is None
    assert chats.shown("<r>yes</r>", choices=["yes"]) == "yes"
    assert chats.refused_at("<r>yes</r>", tools=TOOLS) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("definition", "cause"),
    [({"enum": [str(i) * 40 for i in range(400)]}, "too large"), ({"anyOf": [{}] * 300}, "alternatives")],
)
def test_references_cannot_multiply_a_schema_without_bound(definition, cause):
    properties = {f"p{i}": {"$ref": "#/$defs/a"} for i in range(200)}
    tool = {"name": "big", "parameters": {"properties": properties, "$defs": {"a": definition}}}
    with pytest.raises(SpeccError, match=f"the tool big .*{cause}"):
        chats_of("xml").refused_at("", tools=[tool])


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["\ud800"]},
        {"regex": "(?=a)"},
        {"choices": []},
        {"tools": [{"name": "a b"}]},
    ],
    ids=ascii,
)
def test_a_bad_constraint_is_refused_by_its_name(options):
    with pytest.raises(OptionError) as refusal:
        chats_of("json").refused_at("", **options)
    assert [refusal.value.option] == [*options]


def test_undeclared_arguments_need_the_schema_s_leave():
    for name in ("json", "xml"):
        for parameters in ({"type": "object"}, SCHEMA | {"additionalProperties": {"type": "integer"}}):
            tools = [{"name": "trip", "parameters": parameters}]
            assert chats_of(name).refused_at(call(name, {"other": 2, "name": 1}), tools=tools) is None


def test_a_tokenizer_may_be_larger_than_the_vocabulary():
    chats = Chats(TEMPLATES["json"], special=[f"<unused{i}>" for i in range(9)], missing_rows=9)
    (mask,) = chats.turn(regex="(?s:.*)").generations()[0].request.grammar.masks([], [-1]).values()
    assert len(mask) == 33 and chats.refused_at('{"name": 1}', json_schema=SCHEMA) is None


HISTORY = [
    {"role": "system", "content": "Be kind."},
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    *QUESTION,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": x, "function": {"name": "rest", "arguments": "{}"}} for x in ("call_a", "call_b")
        ],
    },
    {"role": "tool", "tool_call_id": "call_b", "content": "B"},
    {"role": "tool", "tool_call_id": "call_a", "content": "A"},
]


def test_a_template_with_two_roles_in_turn_is_told_of_tools_and_says_so():
    chats = Chats(
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('no') }}{% endif %}[{{ m.content }}]{% endfor %}"
    )
    first, second, third = chats.prompt(HISTORY, tools=TOOLS[1:])[1:-1].split("][")
    assert first.startswith("Be kind.\n\nYou can call") and first.endswith("Be brief.\n\nPlan my trip.")
    assert second == written([("rest", {})] * 2, HERMES) and '"name": "rest"' in first
    assert third == "<tool_response>\nB\n</tool_response>\n\n<tool_response>\nA\n</tool_response>"
    assert "<tool_call>" in chats.maker.notice


def test_a_template_of_single_calls_gets_each_with_its_own_result():
    prompt = chats_of("channel").prompt(HISTORY, tools=TOOLS)
    assert prompt.count("to=rest") == 2 and prompt.index(">A<") < prompt.rindex("to=rest") < prompt.index(
        ">B<"
    )


def test_tools_go_where_the_template_looks_and_ids_take_its_shape():
    source = TEMPLATES["json"].replace(
        "{% if tools %}{{ tools | tojson }}{% endif %}", "{{ messages[0].tools }}"
    )
    check = "{{ raise_exception('id') if c.id | length != 9 }}<use>{{ c.id }}"
    chats = Chats(
        source.replace("<use>", check).replace(
            "{{ m.content }}{% endif %}", "{{ m.tool_call_id }}{{ m.content }}{% endif %}"
        )
    )
    prompt = chats.prompt([{"role": "system", "content": ""}, *HISTORY[2:]], tools=TOOLS[1:])
    assert prompt.count(prompt.partition("<use>")[2][:9]) == 2 and '{"name": "rest"}' in prompt


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [("It is ", "<mind>a", ("", "<mind>a", [])), ("<mind>Hm", "m</mind>b", ("m", "b", []))],
)
def test_a_last_message_is_continued(begun, rest, expected):
    chats, messages = chats_of("json"), [*QUESTION, {"role": "assistant", "content": begun}]
    assert chats.prompt(messages, continue_final_message=True) == chats.prompt() + begun
    assert meaning(events_of(chats.turn(messages, continue_final_message=True).parser(), rest)) == expected
    with pytest.raises(SpeccError, match="last message from the assistant"):
        chats.turn(continue_final_message=True)


def test_a_response_template_fills_in_what_the_chat_template_lacks():
    calls = {"open": "<go>", "close": "</go>", "content": "json", "transform": {"function": "{content}"}}
    described = {"fields": {"thinking": {"open": "<t>\n", "close": "</t>"}, "tool_calls": calls}}
    assert summary(with_response_template(ChatFormat(), described)) == [
        ("Reasoning", "<t>...</t>"),
        ("Tool calls", '<go>{"name": "NAME", "arguments": {"KEY": "TEXT"}}</go>'),
    ]
    patterned = {"fields": {"thinking": {"open_pattern": r"<t(?P<x>\w+)>", "close": "</t>"}}}
    assert with_response_template(ChatFormat(), patterned) == ChatFormat()
    found = chats_of("xml").maker.format
    assert with_response_template(found, described) == found
