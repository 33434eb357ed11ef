"""What programs may be written against, as a list of facts. A later release may only add to it."""

import inspect
import re
from pathlib import Path

import typer

import specc
import specc.drafters
import specc.runtime.server.app
import specc.toolkit
from specc.cli.app import app
from specc.runtime.options import _NAMES
from specc.runtime.result import Stats
from specc.runtime.server.protocols.chat import Chat
from specc.runtime.server.protocols.completions import Completion

STABLE_OPS = (
    "linear norm rope pointwise lookup reduce concat slice_columns gather_columns take_rows take_rows_or"
)
MEMBERS = {
    specc.Model: "generate stream encode close has_tokenizer has_chat_template",
    specc.Result: "to_json",
    specc.toolkit.Builder: "call weight",
    specc.drafters.Drafter: "taps draft_counts absorb propose",
    specc.drafters.Stage: "accepted step block extended shifted tokens at embed head run remember draft",
}


def _parameters(name, function):
    yield name
    if inspect.isfunction(function):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            default = "" if each.default is each.empty else f"={each.default!r}"
            is_positional = each.kind is each.POSITIONAL_OR_KEYWORD
            if each.kind is not each.VAR_KEYWORD:
                yield f"{name}({f'{place}: ' * is_positional}{each.name}{default})"


def public_surface():
    facts = []
    for module in (specc, specc.toolkit, specc.drafters):
        for name in module.__all__:
            facts += _parameters(f"{module.__name__}.{name}", getattr(module, name))
    for name in STABLE_OPS.split():
        facts += _parameters(f"ops.{name}", getattr(specc.toolkit.ops, name).definition)
    for owner, names in MEMBERS.items():
        for name in names.split():
            facts += _parameters(f"{owner.__name__}.{name}", getattr(owner, name))
    for record in (specc.Result, Stats):
        facts += [f"{record.__name__}.{name}" for name in record.__annotations__]
    facts += [f"generate({name})" for name in sorted(_NAMES)]
    for name, command in typer.main.get_command(app).commands.items():
        options = (each for each in command.params if each.param_type_name == "option")
        facts += [f"specc {name} {flag}" for each in options for flag in (*each.opts, *each.secondary_opts)]
    routes = re.findall(r'app\.(get|post)\("(.*?)"\)', Path(specc.runtime.server.app.__file__).read_text())
    facts += [f"{method.upper()} {path}" for method, path in routes]
    return facts + [
        f"{body.__name__} body: {key}" for body in (Chat, Completion) for key in body.model_fields
    ]
