"""What a request may hold. Any other key is refused, unless it is null. The engine checks most ranges."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specc.runtime.server.errors import ApiError

MAX_CHOICES = 16
MAX_SEQUENCES = 128  # prompts times choices
MAX_TOOLS = 128
MAX_MESSAGES = 8192


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {key: each for key, each in given.items() if each is not None}
            if isinstance(given, dict)
            else given
        )


class ToolFunction(_Part):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Part):
    type: Literal["function"]
    function: ToolFunction


class CalledFunction(_Part):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = None  # OpenAI's client sends back what it added, here and below


class ToolCall(_Part):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(_Part):
    type: Literal["text"]
    text: str


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: list[Any] | None = Field(None, max_length=0)
    parsed: Any = None


class JsonSchema(_Part):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # it always is


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(_Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Shared(_Part):
    """The options that go to the engine as they are."""

    temperature: float = 1.0
    top_p: float | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Any = None
    stop: Any = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    draft_tokens: Any = None
    tree: bool | None = None


class Common(Shared):
    model: str | None = None
    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    top_k: int | None = Field(None, ge=-1)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None  # a label, which asks for nothing


class Chat(Common):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Tool | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    parse_special_tokens: bool = False
    store: Literal[False] = False


class Completion(Common):
    prompt: Any
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1


Body = TypeVar("Body", bound=Common)


def validated(kind: type[Body], given: Any) -> Body:
    if not isinstance(given, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        # pydantic names the members of a union too.
        place = ".".join(str(each) for each in first["loc"] if "[" not in str(each))
        if first["type"] == "extra_forbidden":
            raise ApiError(
                f"{place} is not supported; leave it out", place, code="unsupported_parameter"
            ) from None
        raise ApiError(f"{place}: {first['msg']}", place) from None
