"""One record of a prompt file: a prompt in any of its forms, and perhaps an answer."""

from dataclasses import dataclass
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.text.prompt_encoder import Prompt

DEFAULT_CATEGORY = "uncategorized"
ANSWER_KEYS = ("answer", "response", "completion")

_FORMS = {
    "prompt": "text that is not blank",
    "messages": "a list of objects with a role and content",
    "conversations": 'a list of objects with "from" and "value"',
    "ids": "a list of whole numbers",
}
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")


@dataclass(frozen=True)
class PromptEntry:
    prompt: Prompt
    category: str
    origin: str  # the file and line, for error messages
    answer: str | list[int] | None = None


def entry_of(value: Any, origin: str) -> PromptEntry:
    record: Any = {"prompt": value} if isinstance(value, str) else value
    keys = [key for key in _FORMS if record.get(key) is not None] if isinstance(record, dict) else []
    if len(keys) != 1:
        known = '"prompt", "messages", "conversations" and "ids"'
        raise SpeccError(f"{origin}: expected an object with exactly one of {known}")
    key, category = keys[0], record.get("category")
    prompt, answer = record[key], _answer(record)
    if not _has_form(key, prompt):
        raise SpeccError(f'{origin}: "{key}" must be {_FORMS[key]}')
    if isinstance(category, dict | list):
        raise SpeccError(f'{origin}: "category" must be text')
    if key == "conversations":
        prompt = [_message(turn, origin) for turn in prompt]
    if key in ("messages", "conversations") and len(prompt) > 1 and prompt[-1].get("role") == "assistant":
        prompt, answer = prompt[:-1], _answer({"answer": prompt[-1].get("content")})
    name = "" if category is None else str(category).strip()
    return PromptEntry(prompt, name or DEFAULT_CATEGORY, origin, answer)


def _has_form(key: str, value: Any) -> bool:
    if key == "prompt":
        return isinstance(value, str) and bool(value.strip())
    return isinstance(value, list) and set(map(type, value)) == {int if key == "ids" else dict}


def _answer(record: dict[str, Any]) -> str | list[int] | None:
    """Anything but text or ids, such as the number that solves a problem, is a label and no answer."""
    values = (record.get(key) for key in ANSWER_KEYS)
    return next((each for each in values if _has_form("prompt", each) or _has_form("ids", each)), None)


def _message(turn: dict[str, Any], origin: str) -> dict[str, str]:
    speaker, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
    if not isinstance(speaker, str) or not isinstance(text, str):
        raise SpeccError(f'{origin}: "conversations" must be {_FORMS["conversations"]}')
    return {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker.lower()), "content": text}
