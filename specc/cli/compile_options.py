"""Turns the fields of `Settings` into flags."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from specc.cli.arguments import parse_ids
from specc.compiler.settings import DEFAULTS, OPTIONS, Settings

Command = TypeVar("Command", bound=Callable[..., None])


def with_compile_options(*names: str, panel: str | None = None) -> Callable[[Command], Command]:
    """The command's `**options` become these flags. One that is not given is None."""

    def add(command: Any) -> Any:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        added = [_parameter(name, panel) for name in names]
        command.__signature__ = signature.replace(parameters=[*own, *added])
        command.__annotations__ |= {each.name: each.annotation for each in added}
        return command

    return add


def settings_of(options: Mapping[str, Any]) -> Settings:
    given: dict[str, Any] = {
        name: parse_ids(value, flag_of(name)) if OPTIONS[name].is_list else value
        for name, value in options.items()
        if value is not None
    }
    return Settings(**given)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(name: str, panel: str | None) -> inspect.Parameter:
    spec = OPTIONS[name]
    kind = bool if DEFAULTS[name] is False else int if spec.span else str
    metavar = spec.metavar or "|".join(spec.choices) or None
    option = typer.Option(flag_of(name), metavar=metavar, help=spec.help, rich_help_panel=panel)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
