"""The options of `generate` and `stream`: their ranges, their defaults, and the request they make."""

import difflib
import numbers
import reprlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specc.runtime.artifact.tables import MAX_BIASED_TOKENS, MAX_END_IDS, MAX_TOP_LOGPROBS
from specc.runtime.engine.request import Request, SamplingParams
from specc.runtime.errors import OptionError, SpeccError
from specc.runtime.text import constraints

DEFAULT_MAX_TOKENS = 512
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 16
MAX_BIAS = 1e6
# Dividing float32 logits by less than this would overflow or drown the noise anyway.
_GREEDY_BELOW = 1e-6

_REAL_RANGES = {
    "temperature": (0.0, 1000.0),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.001, 1000.0),
    "frequency_penalty": (-1000.0, 1000.0),
    "presence_penalty": (-1000.0, 1000.0),
}
_SAMPLING_SWITCHES = {"temperature", "top_k", "top_p", "min_p"}
_NAMES = {
    *_REAL_RANGES,
    *("max_tokens", "min_tokens", "top_k", "logit_bias", "seed", "stop", "ignore_eos"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "draft_tokens", "tree", "raw", "chat_template_kwargs"),
    *("parse_special_tokens", "continue_final_message", "stop_token_ids", "thinking_token_budget"),
    *constraints.NAMES,
}


@dataclass(frozen=True)
class Limits:
    """What one artifact can serve."""

    vocabulary: int
    context: int
    max_draft_tokens: int
    max_tree_tokens: int
    end_ids: tuple[int, ...]
    has_tokenizer: bool


@dataclass(frozen=True)
class Options:
    max_tokens: int
    min_tokens: int
    sampling: SamplingParams
    seed: int | None
    stop: tuple[str, ...]
    end_ids: tuple[int, ...]
    top_logprobs: int | None
    prompt_logprobs: int | None
    draft_tokens: int | None
    tree: bool
    raw: bool
    chat_template_kwargs: Mapping[str, Any]
    parse_special_tokens: bool
    continue_final_message: bool
    tool_use: constraints.ToolUse
    output_rule: constraints.OutputRule | None
    thinking_token_budget: int | None

    def request(self, prompt: list[int], context: int) -> Request:
        """Without a seed each request draws its own, short enough to survive any JSON reader."""
        max_tokens = min(self.max_tokens, context - len(prompt))
        return Request(
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=replace(self.sampling, seed=secrets.randbits(32) if self.seed is None else self.seed),
            end_ids=self.end_ids,
            min_tokens=min(self.min_tokens, max_tokens),
            top_logprobs=self.top_logprobs,
            prompt_top_logprobs=self.prompt_logprobs,
            draft_tokens=self.draft_tokens if max_tokens else 0,
            tree=self.tree,
        )


def parse_options(options: Mapping[str, Any], limits: Limits) -> Options:
    """Validate keyword options. None stands for an option's default."""
    for name in options:
        if name not in _NAMES:
            close = difflib.get_close_matches(name, _NAMES, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(sorted(_NAMES))}"
            raise SpeccError(f"unknown option {name!r}; {hint}")
    given = {name: value for name, value in options.items() if value is not None}
    min_tokens = whole_number("min_tokens", given.get("min_tokens", 0), 0)
    if (scored := given.get("prompt_logprobs")) is not None:
        scored = whole_number("prompt_logprobs", scored, 0, min(MAX_TOP_LOGPROBS, limits.vocabulary))
    max_tokens = given.get("max_tokens", max(DEFAULT_MAX_TOKENS, min_tokens))
    max_tokens = whole_number("max_tokens", max_tokens, 1 if scored is None else 0)
    if min_tokens > max_tokens:
        raise SpeccError(f"min_tokens ({min_tokens}) must not exceed max_tokens ({max_tokens})")
    drafts = given.get("draft_tokens", "auto")
    tree = _flag(given, "tree") if "tree" in given else isinstance(drafts, str)
    tool_use, output_rule = constraints.tool_use(given), constraints.output_rule(given)
    if (tool_use.functions or output_rule) and (min_tokens or _flag(given, "ignore_eos")):
        option = output_rule.option if output_rule and not tool_use.is_required else "tools"
        raise OptionError(
            f"with {option} the grammar ends the output; leave ignore_eos and min_tokens out", option
        )
    if (budget := given.get("thinking_token_budget")) is not None:
        budget = whole_number("thinking_token_budget", budget, 0)
    own_ends = _stop_token_ids(given.get("stop_token_ids", ()), limits)
    return Options(
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        sampling=_sampling(given, limits.vocabulary),
        seed=whole_number("seed", given["seed"], 0, 2**64 - 1) if "seed" in given else None,
        stop=_stop_strings(given.get("stop", ()), limits.has_tokenizer),
        end_ids=tuple(dict.fromkeys((*(() if _flag(given, "ignore_eos") else limits.end_ids), *own_ends))),
        top_logprobs=_top_logprobs(given, limits.vocabulary),
        prompt_logprobs=scored,
        draft_tokens=_draft_tokens(drafts, limits.max_tree_tokens if tree else limits.max_draft_tokens),
        tree=tree,
        raw=_flag(given, "raw"),
        chat_template_kwargs=_template_variables(given.get("chat_template_kwargs", {})),
        parse_special_tokens=_flag(given, "parse_special_tokens"),
        continue_final_message=_flag(given, "continue_final_message"),
        tool_use=tool_use,
        output_rule=output_rule,
        thinking_token_budget=budget,
    )


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < low or (high is not None and value > high):
        span = f"of {low} or more" if high is None else f"from {low} to {high}"
        raise _must_be(name, f"a whole number {span}", value)
    return int(value)


def real_number(name: str, value: Any, low: float, high: float) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_real or not low <= value <= high:
        raise _must_be(name, f"a number from {low:g} to {high:g}", value)
    return float(value)


def _flag(given: Mapping[str, Any], name: str) -> bool:
    value = given.get(name, False)
    if not isinstance(value, bool):
        raise _must_be(name, "True or False", value)
    return value


def _sampling(given: Mapping[str, Any], vocabulary: int) -> SamplingParams:
    values: dict[str, Any] = {
        name: real_number(name, given[name], *span) for name, span in _REAL_RANGES.items() if name in given
    }
    if values.get("top_p") == 0:
        raise _must_be("top_p", "above 0", given["top_p"])
    temperature = values.get("temperature", 1.0 if _SAMPLING_SWITCHES & given.keys() else 0.0)
    values["temperature"] = temperature if temperature >= _GREEDY_BELOW else 0.0
    top_k = whole_number("top_k", given.get("top_k", 0), 0)
    bias = _logit_bias(given.get("logit_bias", {}), vocabulary)
    return SamplingParams(top_k=top_k if top_k < vocabulary else 0, logit_bias=bias, **values)


def _logit_bias(bias: Any, vocabulary: int) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise _must_be("logit_bias", "a mapping from token ids to numbers", bias)
    if len(bias) > MAX_BIASED_TOKENS:
        raise SpeccError(f"logit_bias names {len(bias)} tokens; the limit is {MAX_BIASED_TOKENS}")
    checked = {}
    for key, value in bias.items():
        from_json = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = whole_number("a token id in logit_bias", int(key) if from_json else key, 0, vocabulary - 1)
        checked[token] = real_number(f"logit_bias[{token}]", value, -MAX_BIAS, MAX_BIAS)
    return checked


def _stop_strings(stop: Any, has_tokenizer: bool) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise _must_be("stop", "a string that is not empty, or a list of them", stop)
    if len(stops) > MAX_STOP_STRINGS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise SpeccError(f"stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH} characters")
    if stops and not has_tokenizer:
        raise SpeccError(
            "stop strings need a tokenizer, and this artifact has none; compile with --tokenizer"
        )
    return tuple(stops)


def _stop_token_ids(ids: Any, limits: Limits) -> list[int]:
    most = min(MAX_STOP_TOKENS, max(MAX_END_IDS - len(limits.end_ids), 0))  # they share a table
    if not isinstance(ids, list | tuple) or len(ids) > most:
        raise _must_be("stop_token_ids", f"a list of up to {most} token ids", ids)
    return [whole_number("a token id in stop_token_ids", each, 0, limits.vocabulary - 1) for each in ids]


def _top_logprobs(given: Mapping[str, Any], vocabulary: int) -> int | None:
    wanted = _flag(given, "logprobs")
    if "top_logprobs" not in given:
        return 0 if wanted else None
    if "logprobs" in given and not wanted:
        raise SpeccError("top_logprobs cannot be combined with logprobs=False; drop one of them")
    return whole_number("top_logprobs", given["top_logprobs"], 0, min(MAX_TOP_LOGPROBS, vocabulary))


def _draft_tokens(value: Any, most: int) -> int | None:
    if isinstance(value, str):
        if value == "auto":
            return None
        raise _must_be("draft_tokens", '"auto" or a whole number', value)
    count = whole_number("draft_tokens", value, 0)
    if count > most:
        raise SpeccError(
            f"draft_tokens is {count}, but this artifact drafts at most {most}; "
            "ask for fewer or compile with a larger --max-draft-tokens"
        )
    return count


def _template_variables(variables: Any) -> Mapping[str, Any]:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise _must_be("chat_template_kwargs", "a mapping from names to values", variables)
    if "messages" in variables:
        raise SpeccError("chat_template_kwargs cannot set messages; pass them as the prompt")
    return variables


def _must_be(name: str, expected: str, value: Any) -> SpeccError:
    return SpeccError(f"{name} must be {expected}, not {' '.join(reprlib.repr(value).split())}")
