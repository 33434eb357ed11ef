"""What the protocols' bodies have in common. The engine checks most ranges.

A key that would change the answer is a field, or else is refused. Any other is passed over.
"""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from specc.runtime.server.errors import ApiError

MAX_CHOICES = 16
MAX_TOOLS = 128
MAX_MESSAGES = 8192
_MOST_LOGGED_KEYS = 256
_LOG = logging.getLogger("specc")


def refused(names: str, *harmless: Any) -> dict[str, tuple[Any, ...]]:
    """Keys, each with the values at which it asks for nothing."""
    return dict.fromkeys(names.split(), harmless)


# Of OpenAI, Anthropic, vLLM, SGLang, llama.cpp and transformers. A route that has one as a field honours it.
_CHANGE_THE_ANSWER = {
    **refused("audio function_call moderation web_search_options previous_response_id conversation"),
    **refused("messages prompt input system instructions text container mcp_servers documents", "", []),
    **refused("max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict"),
    **refused("tools functions stop stop_sequences bad_words logits_processors lora lora_path", "", []),
    **refused("response_format output_config output_format json_schema regex ebnf grammar", ""),
    **refused("structured_outputs guided_json guided_regex guided_choice"),
    **refused("parse_special_tokens return_speculation", False),
    **refused("guided_grammar guided_whitespace_pattern structural_tag allowed_token_ids prompt_embeds"),
    **refused("reasoning reasoning_effort thinking enable_thinking thinking_token_budget verbosity"),
    **refused("suffix chat_template truncate_prompt_tokens cache_salt prompt_logprobs do_sample", ""),
    **refused("echo logprobs top_logprobs background use_beam_search include_stop_str_in_output", False),
    **refused("add_special_tokens continue_final_message return_token_ids return_tokens_as_token_ids", False),
    **refused("mirostat top_a dynatemp_range dry_multiplier xtc_probability no_repeat_ngram_size", 0),
    **refused("n best_of num_beams length_penalty repeat_penalty typical_p tfs_z", 1),
    **refused("skip_special_tokens include_reasoning add_generation_prompt parallel_tool_calls", True),
    **refused("chat_template_kwargs", {}),
    **refused("tool_choice", "none", "auto"),
    **refused("modalities", ["text"]),
    **refused("context_management", [], {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
}
_ASK_NOTHING = {
    *("metadata", "user", "safety_identifier", "service_tier", "store", "priority", "request_id", "speed"),
    *("cache_control", "cache_prompt", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("prediction", "include_obfuscation", "provider_specific_fields", "eager_input_streaming"),
    *("stream_options", "include", "truncation", "max_tool_calls"),
    # Clients send back what they were given, and what they added to it.
    *("id", "index", "status", "phase", "annotations", "citations", "logprobs", "signature", "caller"),
    *("parsed", "parsed_arguments", "parsed_output", "encrypted_content"),
}


class BodyPart(BaseModel):
    """Null stands for the default, and 40.0 for 40."""

    model_config = ConfigDict(strict=True)
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        fields, kept = _keys_of(cls), {}
        for key, value in given.items():
            if value is None:
                continue
            if key in fields:
                is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
                kept[key] = int(value) if is_whole else value
            elif key in cls.REFUSED:
                if value not in cls.REFUSED[key]:
                    raise _UnsupportedKeyError(key)
            elif key not in _ASK_NOTHING and info.context is not None:
                info.context.add(key)
        return kept


@cache
def _keys_of(part: type[BodyPart]) -> set[str]:
    return {each.alias or name for name, each in part.model_fields.items()}


class _UnsupportedKeyError(ValueError):
    """Its text is the key. pydantic adds where it lies."""


class Body(BodyPart):
    REFUSED = _CHANGE_THE_ANSWER
    model: str | None = None


class TextPart(BodyPart):
    type: Literal["text", "input_text", "output_text"]
    text: str


Text = Annotated[list[TextPart], Field(fail_fast=True)] | str
Verbosity = Literal["low", "medium", "high"]


def plain_text(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(each.text for each in text)


class ToolFunction(BodyPart):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> dict[str, Any]:
        keys = self.model_fields_set & set(ToolFunction.model_fields)
        return {"type": "function", "function": self.model_dump(include=keys)}


def thinking_variables(effort: str | None, **others: Any) -> dict[str, Any]:
    """For the chat template. Some templates have levels of effort, and others only a switch."""
    variables = {"reasoning_effort": effort, "enable_thinking": effort and effort != "none"}
    return {name: each for name, each in (variables | others).items() if each is not None}


class UnknownKeys:
    """Logs each once, up to a limit, so that a misspelt one can be found."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def note(self, keys: set[str]) -> None:
        for key in sorted({each[:64] for each in keys} - self._logged):
            if len(self._logged) >= _MOST_LOGGED_KEYS:
                return
            self._logged.add(key)
            _LOG.warning("specc: warning: a request has the unknown key %a, which has no effect", key)


_Body = TypeVar("_Body", bound=Body)


def validated(kind: type[_Body], given: Any, unknown: UnknownKeys | None = None) -> _Body:
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    keys: set[str] = set()
    try:
        body = kind.model_validate(given, context=keys)
    except ValidationError as error:
        first = error.errors()[0]
        # pydantic names the members of a union too.
        path = [str(each) for each in first["loc"] if "[" not in str(each)]
        if isinstance(key := first.get("ctx", {}).get("error"), _UnsupportedKeyError):
            place = ".".join([*path, str(key)])
            raise ApiError(
                f"{place} is not supported here; leave it out", place, code="unsupported_parameter"
            ) from None
        raise ApiError(f"{'.'.join(path)}: {first['msg']}", ".".join(path)) from None
    if unknown:
        unknown.note(keys)
    return body
