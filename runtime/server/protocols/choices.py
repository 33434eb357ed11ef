"""What OpenAI's chats and completions share: their keys, and a reply made of choices."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from specc.runtime.server.bodies import parse_json
from specc.runtime.server.errors import ApiError
from specc.runtime.server.jobs import Job, Update
from specc.runtime.server.protocols.base import Generating
from specc.runtime.server.replies import Reply, new_id
from specc.runtime.server.schema import MAX_CHOICES, BodyPart, refused

ANY_OBJECT = {"type": "object"}


class JsonSchema(BodyPart):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = True  # it always is


class ResponseFormat(BodyPart):
    REFUSED = refused("schema")
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                "response_format must have a json_schema just if that is its type", "response_format"
            )
        return self.json_schema.value if self.json_schema else None if self.type == "text" else ANY_OBJECT


class StructuredOutputs(BodyPart):
    """vLLM's."""

    REFUSED = refused("grammar structural_tag whitespace_pattern disable_additional_properties", False)
    value: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[Any] | None = None


class StreamOptions(BodyPart):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class WithChoices(Generating):
    KEYS = {"json_schema": "response_format"}  # noqa: RUF012 (the base class declares the type)
    max_tokens: int | None = None
    stop: Any = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: dict[str, Any] | str | None = None  # vLLM's older names
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None
    return_speculation: bool = False
    user: str | None = None  # a label, which asks for nothing

    def output_rule(self) -> dict[str, Any]:
        outputs = self.structured_outputs
        asked = [
            ("json_schema", self.response_format and self.response_format.wanted()),
            ("json_schema", ANY_OBJECT if outputs.json_object else None),
            ("json_schema", outputs.value),
            ("json_schema", self.guided_json),
            ("regex", outputs.regex),
            ("regex", self.guided_regex),
            ("choices", outputs.choice),
            ("choices", self.guided_choice),
        ]
        if len(rules := [each for each in asked if each[1] is not None]) > 1:
            raise ApiError("the output has several constraints; give one of them", "structured_outputs")
        return {
            option: parse_json(rule, "the schema") if option == "json_schema" and type(rule) is str else rule
            for option, rule in rules
        }


class ChoicesReply(Reply):
    LAST_EVENT = b"data: [DONE]\n\n"

    def __init__(self, job: Job, name: str, body: WithChoices, kind: str, prefix: str) -> None:
        super().__init__(job, name)
        self._head = {"id": new_id(prefix), "object": kind, "created": self.created, "model": name}
        self._options, self._finals = body.stream_options, list[dict[str, Any]]()

    @abstractmethod
    def choice(self, update: Update) -> dict[str, Any]: ...

    def chunks(self, update: Update) -> Iterator[dict[str, Any]]:
        """With no stream, each choice has a single update, which `whole` gives."""
        choice = {"index": update.choice} | self.choice(update)
        if self.job.origins:
            origins, is_last = self.job.origins[update.choice], update.finish_reason is not None
            choice["speculation"] = origins.take(update.text, update.tokens, is_last)
        if not self.job.query.stream:
            self._finals.append(choice)
        elif self._options.continuous_usage_stats:
            yield self._head | {"choices": [choice], "usage": self._usage()}
        else:
            yield self._head | {"choices": [choice]}
        if not self.unfinished and self._options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def whole(self) -> dict[str, Any]:
        choices = sorted(self._finals, key=lambda each: each["index"])
        return self._head | {"choices": choices, "usage": self._usage()}

    def spelling(self, token: int) -> str:
        return self.job.vocabulary.bytes_of(token).decode(errors="backslashreplace")

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.job.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.job.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.job.cached_tokens},
        }
