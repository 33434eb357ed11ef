"""The options that say what form an answer takes: tools, and a schema, a pattern or a choice."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specc.runtime.errors import OptionError
from specc.runtime.text.grammar_limits import MAX_PATTERN_LENGTH

MAX_SCHEMA_BYTES = 128 << 10  # of a schema, of the choices, or of all the tools
MAX_TOOLS = 128
NAMES = ("tools", "tool_choice", "parallel_tool_calls", "json_schema", "regex", "choices")
_FUNCTION_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")

Function = Mapping[str, Any]  # OpenAI's: name, description, parameters and strict


@dataclass(frozen=True)
class ToolUse:
    tools: tuple[Mapping[str, Any], ...] = ()  # what the prompt lists
    functions: tuple[Function, ...] = ()  # what the answer may call
    is_required: bool = False
    is_parallel: bool = True


@dataclass(frozen=True)
class OutputRule:
    option: str  # json_schema, regex or choices
    value: Any


def tool_use(given: Mapping[str, Any]) -> ToolUse:
    listed, choice = _plain(given.get("tools", []), "tools"), given.get("tool_choice", "auto")
    if not isinstance(listed, list) or len(listed) > MAX_TOOLS:
        raise OptionError(f"tools must be a list of up to {MAX_TOOLS} functions", "tools")
    tools = tuple(_tool(each, number) for number, each in enumerate(listed, 1))
    functions = {each["function"]["name"]: each["function"] for each in tools}
    if not isinstance(is_parallel := given.get("parallel_tool_calls", True), bool):
        raise OptionError("parallel_tool_calls must be True or False", "parallel_tool_calls")
    if isinstance(choice, Mapping) and isinstance(named := choice.get("function", choice), Mapping):
        functions = {name: each for name, each in functions.items() if name == named.get("name")}
        choice, is_parallel = "required", False
    if choice not in ("auto", "none", "required"):
        raise OptionError('tool_choice must be "auto", "none", "required" or {"name": ...}', "tool_choice")
    if choice == "required" and not functions:
        raise OptionError(
            "tool_choice asks for a function that is not among the tools; add it", "tool_choice"
        )
    return ToolUse(
        tools, () if choice == "none" else (*functions.values(),), choice == "required", is_parallel
    )


def output_rule(given: Mapping[str, Any]) -> OutputRule | None:
    options = [name for name in ("json_schema", "regex", "choices") if name in given]
    if not options:
        return None
    if len(options) > 1:
        raise OptionError(f"{' and '.join(options)} cannot be combined; give one of them", options[1])
    option, value = options[0], _plain(given[options[0]], options[0])
    if option == "json_schema" and not isinstance(value, dict):
        raise OptionError("json_schema must be a JSON Schema, as a dict", option)
    if option == "regex" and not (isinstance(value, str) and 0 < len(value) <= MAX_PATTERN_LENGTH):
        raise OptionError(f"regex must be a string of 1 to {MAX_PATTERN_LENGTH} characters", option)
    if option == "choices" and not (
        isinstance(value, list) and value and all(isinstance(each, str) and each for each in value)
    ):
        raise OptionError("choices must be a list of strings that are not empty", option)
    return OutputRule(option, value)


def _tool(tool: Any, number: int) -> Mapping[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and _FUNCTION_NAME.fullmatch(function["name"])
        and isinstance(function.get("parameters") or {}, dict)
    ):
        raise OptionError(
            f'tool {number} must look like {{"name": "get_time", "parameters": a JSON Schema}}, '
            "with a name of letters, digits, _, . and -",
            "tools",
        )
    kept = {key: each for key, each in function.items() if key != "type" and each is not None}
    return {"type": "function", "function": kept}


def _plain(value: Any, option: str) -> Any:
    """A copy made of JSON's own types."""
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{option} is not plain JSON: {error}", option) from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise OptionError(f"{option} is over {MAX_SCHEMA_BYTES >> 10} KiB; shorten it", option)
    return json.loads(text)
