"""What a published template writes is allowed by the grammar, parsed back, and rendered as a second turn."""

import json
import re
from itertools import product, takewhile
from operator import eq
from pathlib import Path

import pytest
from format_kit import QUESTION, Chats, events_of, meaning
from tiers import in_tiers

from specc.runtime.artifact.chat_format import MAX_MARKUP
from specc.runtime.errors import SpeccError

FOLDER = Path(__file__).parents[3] / "shared" / "templates"
# What these models' generation_config.json would name.
ENDS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|END_OF_TURN_TOKEN|>", "<end_of_turn>", "<turn|>", "<sep>"),
    *("<|tool_response>", "<|end_of_text|>", "<|return|>", "<|call|>", "<|user|>", "<|observation|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
]
TAGS = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value)>")
THOUGHT, TEXT = "First the weather.", "It is warm."
STOP = {"type": "object", "properties": {"name": {"type": "string"}, "hours": {"type": "number"}}}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer", "minimum": 1},
    "is_alone": {"type": "boolean"},
    "stops": {"type": "array", "items": STOP},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: each | {"description": "Some."} for key, each in PROPERTIES.items()},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": parameters}}
    for name, parameters in [("plan_trip", PARAMETERS), ("plan", {"type": "object", "properties": {}})]
]
ARGUMENTS = {
    "unit": "C",
    "days": 3,
    "city": 'São "Paulo"\n<b>, {x}',
    "stops": [{"hours": 1.5, "name": "Sé"}, {}],
    "is_alone": True,
    "code": "007",
}
CALLS = [("plan", {}), ("plan_trip", ARGUMENTS)]
KNOWN_MISSES = {"MiroThinker"}  # it assigns to keys of messages, which Jinja does not allow


def spellings(thought, text, calls):
    """Of one answer, since templates differ in what they expect."""
    for key, as_text, content in product(
        ["reasoning_content", "thinking", "parts"], [False, True], [text, None]
    ):
        message = {"role": "assistant", "content": content} | ({key: thought} if thought else {})
        if key == "parts":
            message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        for number, (name, arguments) in enumerate(calls):
            function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
            call = {"id": f"abcdefgh{number}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        yield message


def written(chats, thought, text, calls):
    """The answer as the template writes it after its own prompt, if it can, and the variables for that."""
    variables = {"enable_thinking": bool(thought), "thinking": bool(thought)}
    for message, tools in product(spellings(thought, text, calls), [TOOLS, None]):
        given = variables | {"tools": tools, "functions": json.dumps(tools)}
        try:
            prompt = chats.template.render(QUESTION, given)
            whole = chats.template.render([*QUESTION, message], given | {"add_generation_prompt": False})
            bare = chats.template.render(QUESTION, given | {"add_generation_prompt": False})
        except SpeccError:
            continue
        reminder = re.split("|".join(map(re.escape, chats.ends)), bare.partition("my trip.")[2], maxsplit=1)[
            -1
        ]
        if len(reminder) > MAX_MARKUP:  # a turn that the template adds to every conversation
            prompt, whole = prompt.replace(reminder, ""), whole.replace(reminder, "")
        prompt, whole = (
            re.findall(r"<[^<>\s]+>|.", x.partition("my trip.")[2], re.S) for x in (prompt, whole)
        )
        answer = "".join(whole[len([*takewhile(bool, map(eq, prompt, whole))]) :])
        answer = re.split("|".join(map(re.escape, ["</s>", *chats.ends])), answer)[0].rstrip()
        words = [thought, text, *(name for name, _ in calls), *(["007"] if calls else [])]
        if all(each in answer for each in words) and not re.search("type['\"]: ", answer):
            if text and calls and answer.endswith(text):
                return None, None  # the text stands for what follows the calls' results
            return answer, variables
    return None, None


def check(path, are_tags_special):
    """Returns how many kinds of answer the template can write."""
    source, count = path.read_text(), 0
    ends = [each for each in ENDS if each in source] + ["<|end|>"] * ("<|return|>" not in source)
    chats = Chats(source, TAGS.findall(source) * are_tags_special, ends)
    chats.ends = ends
    answers = [(THOUGHT, TEXT, []), ("", "", CALLS), ("", TEXT, CALLS), (THOUGHT, "", CALLS)]
    if not written(chats, "", "", CALLS)[0]:
        answers = [(thought, text, calls[1:]) for thought, text, calls in answers]
    for thought, text, calls in answers:
        answer, variables = written(chats, thought, text, calls)
        if answer is None:
            continue
        count, options = count + 1, {"tools": TOOLS, "chat_template_kwargs": variables}
        turn = chats.turn(**options)
        if text and calls and turn.chat.reasoning.is_channel:
            thought, text = text, ""
        if turn.chat.place == "reasoning" and turn.chat.reasoning.closing not in answer:
            answer = turn.chat.reasoning.closing + answer  # which the template drops from earlier turns
        assert chats.refused_at(answer, **options) is None
        if calls:
            assert chats.refused_at(answer.replace("unit", "size"), **options).startswith(("s", "i"))
        if calls and not text:
            assert chats.refused_at(answer, tool_choice="required", **options) is None
            assert chats.refused_at(answer, tool_choice="none", **options) is not None
        shown = chats.shown(answer, **options)
        events = events_of(turn.parser(), shown)
        assert meaning(events) == (thought, text, calls)
        for cut in range(len(shown)) if are_tags_special else [0]:
            assert events_of(turn.parser(), [shown[:cut], shown[cut:]]) == events
        check_second_turn(chats, options, thought, text, calls)
    assert count or not re.search(r"tool_calls|reasoning_content", source), "it has code that never ran"
    return count


def check_second_turn(chats, options, thought, text, calls):
    ids = [f"call_{number:024}" for number in range(len(calls))]
    made = [
        {"id": id_, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id_, (name, arguments) in zip(ids, calls, strict=True)
    ]
    answer = {"role": "assistant", "content": text or None, "reasoning_content": thought, "tool_calls": made}
    replies = [{"role": "tool", "tool_call_id": id_, "content": f"Result {id_[-1]}"} for id_ in ids]
    rules = [{"role": "system", "content": "Be kind."}, {"role": "developer", "content": "Be brief."}]
    replies = replies or [{"role": "user", "content": "Thanks."}]
    prompt = chats.prompt([*rules, *QUESTION, answer, *replies], **options)
    for word in ["Be kind.", "Be brief.", "is_alone", text, *(each["content"] for each in replies)]:
        assert word in prompt
    assert ("007" in prompt) == bool(calls)


@pytest.mark.slow
@pytest.mark.skipif(not FOLDER.is_dir(), reason="needs ../shared/templates")
@pytest.mark.parametrize("are_tags_special", in_tiers([True, False], slow=[]))
def test_nine_in_ten_templates_make_the_round_trip(are_tags_special):
    passed, failed = [], {}
    for path in sorted(FOLDER.glob("*.jinja")):
        try:
            passed += [path.stem] * bool(check(path, are_tags_special))
        except (AssertionError, AttributeError, SpeccError, ValueError) as error:
            failed[path.stem] = error
    assert {name: error for name, error in failed.items() if name not in KNOWN_MISSES} == {}
    assert len(passed) >= max(34, 9 * len(failed))
