"""Tools and JSON output: what the prompt says of them, and the grammar that the answer follows."""

import json
from typing import Any

from specc.runtime.server.bodies import parse_json, require_simple
from specc.runtime.server.errors import ApiError
from specc.runtime.server.schema import Chat, Common, Message, ResponseFormat, Tool, ToolFunction
from specc.runtime.text.grammar import Vocabulary
from specc.runtime.text.grammar_limits import require_short_patterns
from specc.runtime.text.parsing import CALL_END, CALL_START

MAX_SCHEMA_BYTES = 128 << 10  # of a response format, or of all the tools
_SPACE = r"/[ \n]{1,2}/?"
# With free whitespace, a small model can write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write <tool_call>
{{"name": its name, "arguments": a JSON object}}
</tool_call>"""


def tool_format_of(template: str) -> str:
    return "llama" if CALL_START not in template and "ipython" in template else "hermes"


def may_need_grammar(body: Common) -> bool:
    return bool(body.response_format or (isinstance(body, Chat) and body.tools))


def offered(body: Chat) -> list[ToolFunction]:
    """The functions that the answer may call."""
    functions, choice = [each.function for each in body.tools], body.tool_choice
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise ApiError("tool_choice asks for a function that is not among the tools; add it", "tool_choice")
    return [] if choice == "none" else functions


def conversation(body: Chat, template: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The messages and the template's variables. A template that knows no tools gets them as text."""
    arguments = (call.function.arguments for each in body.messages for call in each.tool_calls or ())
    require_simple("".join(each for each in arguments if isinstance(each, str)), "the JSON in the calls")
    messages = [_message(each, number) for number, each in enumerate(body.messages)]
    tools = [each.model_dump(exclude_unset=True) for each in body.tools]
    _require_small(tools, "tools")
    if "tools" in template:
        return messages, body.chat_template_kwargs | ({"tools": tools} if tools else {})
    for message in messages:
        for call in message.pop("tool_calls", []):
            message["content"] += (
                f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}"
            )
        if message["role"] == "tool":
            message |= {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if offered(body):
        text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(each, ensure_ascii=False) for each in tools))
        own = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": own + text})
    return messages, body.chat_template_kwargs


def _message(message: Message, number: int) -> dict[str, Any]:
    content, place = message.content, f"messages.{number}"
    if content is None and not message.tool_calls:
        raise ApiError(f"{place} has no content; give it some text", place)
    entry = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    entry["role"] = "system" if message.role == "developer" else message.role
    entry["content"] = (
        "\n".join(each.text for each in content) if isinstance(content, list) else content or ""
    )
    if reasoning := message.reasoning_content or message.reasoning:
        entry["reasoning_content"] = reasoning
    for call in message.tool_calls or ():
        arguments = call.function.arguments
        if isinstance(arguments, str):  # templates expect an object
            arguments = parse_json(arguments or "{}", f"a call's arguments in {place}")
        function = {"name": call.function.name, "arguments": arguments}
        entry.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return entry


def json_rule(wanted: ResponseFormat | None) -> str | None:
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError("response_format must have a json_schema just if that is its type", "response_format")
    if wanted is None or wanted.type == "text":
        return None
    schema = wanted.json_schema.value if wanted.json_schema else {"type": "object"}
    _require_small(schema, "response_format")
    return _json(schema, is_strict=True)


def lark(
    vocabulary: Vocabulary, answer: str | None, body: Chat | None, tool_format: str
) -> tuple[str, list[str]]:
    """The grammar for a JSON `answer`, for calls, or for either; and the markers that come before it."""
    rules, starts, awaited = [], [], []
    if functions := offered(body) if body else []:
        assert body
        key, is_optional = "parameters" if tool_format == "llama" else "arguments", body.tool_choice == "auto"
        for i, each in enumerate(functions):
            head = json.dumps(f'{{"name": "{each.name}", "{key}": ')
            schema = {"type": "object"} | (each.parameters or {"additionalProperties": False})
            rules += [f'call{i}: {head} arguments{i} "}}"', f"arguments{i}: {_json(schema, each.strict)}"]
        rules.append("call: " + " | ".join(f"call{i}" for i in range(len(functions))))
        answer = answer if is_optional else None
        if tool_format == "llama":
            starts = ["call", *([r"/[^{\s](?s:.*)/"] if is_optional and not answer else [])]
        else:
            opening, more = (
                vocabulary.terminal(CALL_START),
                body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
            )
            rules.append(f"rest: {_SPACE} call {_SPACE} {vocabulary.terminal(CALL_END)}")
            awaited = [CALL_START] if is_optional and not answer else []
            starts = [f"{'' if awaited else opening} rest" + f" ({_SPACE} {opening} rest)*" * more]
    if answer:
        rules, starts = [*rules, f"answer: {answer}"], [*starts, "answer"]
    space = "" if awaited else _SPACE
    return "\n".join([f"start: {space} ({' | '.join(starts)})", *rules]) if starts else "", awaited


def _json(schema: dict[str, Any], is_strict: bool) -> str:
    """Unless it is strict, a keyword that llguidance cannot enforce is passed over, as at OpenAI."""
    require_short_patterns(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}})


def _require_small(value: Any, param: str) -> None:
    if len(json.dumps(value)) > MAX_SCHEMA_BYTES:
        raise ApiError(f"{param} is over {MAX_SCHEMA_BYTES >> 10} KiB; shorten it", param)
