"""`specc run`."""

import json
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from specc import api
from specc.cli import arguments
from specc.cli.chat import Conversation
from specc.cli.models import DraftName, ModelName, artifact_for, compiles_models
from specc.cli.piped import with_piped_text
from specc.cli.terminal import note
from specc.runtime.errors import SpeccError
from specc.runtime.options import DEFAULT_MAX_TOKENS
from specc.runtime.text.constraints import MAX_SCHEMA_BYTES


@compiles_models
def run(
    name: ModelName,
    prompt: Annotated[
        str | None,
        typer.Argument(
            metavar="PROMPT",
            help="It follows any piped text; - is that text alone. Without one, each line is a chat turn.",
        ),
    ] = None,
    ids: Annotated[str | None, typer.Option(metavar="1,2,3", help="Token ids, in place of PROMPT.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    raw: arguments.Raw = False,
    chat_template_kwargs: arguments.TemplateKwargs = None,
    parse_special_tokens: Annotated[
        bool,
        typer.Option("--parse-special-tokens", help="Read special tokens in messages as tokens, not text."),
    ] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help=f"The most tokens to write. By default, {DEFAULT_MAX_TOKENS}."),
    ] = None,
    min_tokens: Annotated[int | None, typer.Option(metavar="N", help="Do not stop within N tokens.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before TEXT. Repeatable.")
    ] = None,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer with JSON that fits this JSON Schema.")
    ] = None,
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of functions that the answer may call.")
    ] = None,
    tool_choice: Annotated[
        str, typer.Option(metavar="auto|required|none|NAME", help="Whether it must call one, or which.")
    ] = "auto",
    ignore_eos: arguments.IgnoreEos = False,
    temperature: arguments.Temperature = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Sample from tokens at least P times as likely as the best."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="By default, one is drawn and shown.")] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="Above 1, discourage tokens seen before.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, typer.Option(metavar="F", help="Lower a token's logit by F for each use so far.")
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(metavar="P", help="Lower a token's logit by P once it has been used.")
    ] = None,
    logit_bias: Annotated[
        list[str] | None, typer.Option(metavar="ID=BIAS", help="Add BIAS to a token's logit. Repeatable.")
    ] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="Add log-probabilities to --json.")] = False,
    top_logprobs: Annotated[
        int | None, typer.Option(metavar="N", help="Also add the N likeliest tokens at each position.")
    ] = None,
    draft_tokens: arguments.DraftTokens = "auto",
    tree: arguments.Tree = None,
    threads: arguments.Threads = None,
    gpu: arguments.Gpu = None,
    cache_gb: arguments.CacheGb = None,
    as_json: arguments.AsJson = False,
    draft: DraftName = None,
    **compile_options: Any,
) -> None:
    """Stream the answer to a prompt, or chat. Greedy unless a sampling option is given."""
    if ids is not None and prompt is not None:
        raise SpeccError("give either a prompt or --ids, not both")
    if ids is not None and (system is not None or chat_template_kwargs is not None):
        raise SpeccError("--ids skips the chat template, so --system and --chat-template-kwargs do not apply")
    if (logprobs or top_logprobs is not None) and not as_json:
        raise SpeccError("log-probabilities are printed only as JSON; add --json")
    first = prompt if ids is None else arguments.parse_ids(ids, "--ids")
    options = {
        "raw": raw,
        "chat_template_kwargs": arguments.parse_template_kwargs(chat_template_kwargs),
        "parse_special_tokens": parse_special_tokens,
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "stop": stop,
        "json_schema": json_schema and _read_json(json_schema, "--json-schema", dict),
        "tools": tools and _read_json(tools, "--tools", list),
        "tool_choice": tool_choice if tool_choice in ("auto", "required", "none") else {"name": tool_choice},
        "ignore_eos": ignore_eos,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "logit_bias": arguments.parse_logit_bias(logit_bias or []),
        "logprobs": logprobs or None,
        "top_logprobs": top_logprobs,
        "draft_tokens": arguments.parse_draft_tokens(draft_tokens),
        "tree": tree,
    }
    api.check_resources(threads, cache_gb)
    artifact = artifact_for(name, draft, compile_options, options)
    with api.open_model(artifact, threads, cache_gb=cache_gb, gpu=gpu) as model, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(f"specc: warning: {message}")
        chat = Conversation(model, options, system=system, as_json=as_json)
        if first is None:
            chat.converse()
        elif isinstance(first, str):
            chat.answer(with_piped_text(first, artifact.metadata.options.context))
        else:
            chat.answer(first)


def _read_json(path: Path, flag: str, kind: type) -> Any:
    way_out = f"give {flag} a file with one JSON {'list' if kind is list else 'object'}"
    try:
        with path.open("rb") as file:
            value = json.loads(file.read(8 * MAX_SCHEMA_BYTES))  # room for its indentation
    except (OSError, ValueError, RecursionError) as error:
        raise SpeccError(f"cannot read {path} as JSON: {error}; {way_out}") from None
    if not isinstance(value, kind):
        raise SpeccError(f"{path} is not {'a list of tools' if kind is list else 'a JSON Schema'}; {way_out}")
    return value
