"""Reduces a tokenizer's files to what the runtime needs."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from specc.frontend.sources import layout
from specc.frontend.sources.architecture import without_redirects
from specc.frontend.sources.files import (
    is_present,
    read_head,
    read_json_object,
    read_optional_json,
    read_text,
)
from specc.frontend.sources.location import locate
from specc.frontend.sources.messages import refusal, refusing
from specc.frontend.sources.source import TextAssets

_NAME_ONE = "give --tokenizer a Hub id, a folder or a tokenizer.json file"


def load_named_tokenizer(name: str | os.PathLike[str]) -> TextAssets:
    if not isinstance(name, str | os.PathLike):
        raise refusal(type(name).__name__, "is not a tokenizer's name", "save it, and give its folder")
    path = locate(name, weights=False)
    if not path.is_dir() and path.name not in (layout.TOKENIZER, layout.SENTENCEPIECE):
        return _assets(_parse(path), None, {})
    text = read_text_assets(path if path.is_dir() else path.parent)
    if text is None:
        raise refusal(name, "has no tokenizer", _NAME_ONE)
    return text


def read_text_assets(folder: Path) -> TextAssets | None:
    """None if the folder has no vocabulary."""
    present = [name for name in layout.TOKENIZER_FILES if is_present(folder / name)]
    if not layout.first_of(layout.VOCABULARIES, present):
        return None
    template = _chat_template(folder)
    if layout.TOKENIZER in present:
        backend = _parse(folder / layout.TOKENIZER)
        # With no settings, AutoTokenizer would guess a class from the model and rebuild the pipeline.
        if not layout.first_of(layout.TOKENIZER_SETTINGS, present):
            return _assets(backend, template, {})

    loaded = _auto_tokenizer(folder, present)
    if not isinstance(getattr(loaded, "backend_tokenizer", None), Tokenizer):
        raise refusal(folder, f"has a {type(loaded).__name__}, which has no tokenizer.json form", _NAME_ONE)
    special = {key: token for key, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    described = read_optional_json(folder / "tokenizer_config.json").get("response_template")
    assets = _assets(loaded.backend_tokenizer, template, special)
    return replace(assets, response_template=described) if isinstance(described, dict) else assets


def _parse(path: Path) -> Tokenizer:
    with refusing(path, "is not a valid tokenizer.json", f"download it again, or {_NAME_ONE}"):
        return Tokenizer.from_str(read_text(path))


def _auto_tokenizer(folder: Path, present: list[str]) -> Any:
    """Loads checked copies, so that a bad file is named and no setting leads to remote code."""
    from transformers import AutoTokenizer

    if is_present(folder / layout.CONFIG):
        present = [*present, layout.CONFIG]
    with TemporaryDirectory() as staging, refusing(folder, "has a tokenizer that does not load", _NAME_ONE):
        for name in present:
            original, copy = folder / name, Path(staging) / name
            if name in (layout.CONFIG, "tokenizer_config.json"):
                copy.write_text(json.dumps(without_redirects(read_json_object(original))))
            elif name.endswith(".json"):
                copy.write_text(json.dumps(read_json_object(original)))
            else:
                read_head(original)
                shutil.copyfile(original, copy)
        return AutoTokenizer.from_pretrained(staging, trust_remote_code=False)


def _chat_template(folder: Path) -> str | None:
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


def _assets(backend: Tokenizer, template: str | None, special: dict[str, str]) -> TextAssets:
    # Training leaves these in many files; AutoTokenizer turns them off on each call.
    backend.no_truncation()
    backend.no_padding()
    eos_id = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
    return TextAssets(backend.to_str(), template, special, eos_id)
