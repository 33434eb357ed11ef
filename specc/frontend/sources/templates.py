"""Finds a model's chat templates, and makes one of them."""

from pathlib import Path

from specc.frontend.sources import layout
from specc.frontend.sources.files import is_present, read_optional_json, read_text
from specc.frontend.sources.messages import refusal


def read_chat_template(folder: Path) -> str | None:
    if is_present(folder / layout.CHAT_TEMPLATE):
        default, tools = read_text(folder / layout.CHAT_TEMPLATE), folder / layout.TOOL_TEMPLATE
        for_tools = read_text(tools) if is_present(tools) else None
    else:
        named = _templates_in(folder / "tokenizer_config.json") or _templates_in(
            folder / layout.PROCESSOR_TEMPLATE
        )
        default, for_tools = named.get("default", ""), named.get("tool_use")
    return joined_templates(default, for_tools)


def joined_templates(default: str, for_tools: str | None) -> str | None:
    """One template, which turns to the model's `tool_use` template when it is given tools."""
    if not (default and for_tools):
        return default or None
    # Jinja drops a template's last newline, and the one after a tag. `+` keeps the spaces before a tag.
    first, second = (each.removesuffix("\n") for each in (for_tools, default))
    return "{% if tools %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"


def _templates_in(settings: Path) -> dict[str, str]:
    given = read_optional_json(settings).get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    named = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(each, str | None) for each in named.values()):
        raise refusal(settings, "has a chat_template that is not text", "correct or remove it")
    return {name: template for name, template in named.items() if template}
