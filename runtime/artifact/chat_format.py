"""How a model writes reasoning and tool calls, and what its chat template accepts. docs/tools.md explains."""

from dataclasses import dataclass, field

from specc.runtime.artifact.records import RecordError

ID, NUMBER = "{id}", "{n}"  # in a call's markup, where the model writes an id or counts its calls
MAX_MARKUP = 256  # characters


def _check(record: object, *not_blank: str) -> None:
    for name, value in vars(record).items():
        if isinstance(value, str) and len(value) > MAX_MARKUP:
            raise RecordError(f"is over {MAX_MARKUP} characters", name)
        if name in not_blank and not value.strip():
            raise RecordError("is blank", name)


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    is_channel: bool = False  # reasoning is a message of its own, so `closing` also ends every prompt

    def __post_init__(self) -> None:
        _check(self, "opening", "closing")


@dataclass(frozen=True)
class CallStart:
    before_name: str
    after_name: str
    may_follow_text: bool = True

    def __post_init__(self) -> None:
        _check(self, *["before_name"] * self.may_follow_text)


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that are not one JSON object. A string is written bare, unless `after_text` is empty."""

    first_key: str
    next_key: str
    before_text: str
    after_text: str
    before_value: str
    after_value: str
    quote: str = ""  # around the strings inside a value, whose keys are then bare; else values are JSON

    def __post_init__(self) -> None:
        _check(self, "before_text", "before_value", *(x for x in ("after_text", "quote") if getattr(self, x)))


@dataclass(frozen=True)
class CallFormat:
    """Calls are: a start, arguments, then any number of (`between`, name, `after_name`, arguments), `end`."""

    starts: tuple[CallStart, ...]  # the template's own is first
    between: str | None  # None if a turn has only one call
    end: str
    tagged: TaggedArguments | None = None
    is_indented: bool = False  # its JSON

    def __post_init__(self) -> None:
        _check(self)
        if not self.starts:
            raise RecordError("is empty", "starts")


@dataclass(frozen=True)
class TemplateTraits:
    """What messages must be like for the template to show them."""

    system: str = "anywhere"  # or "first", or "never", or "asked": first, and only if the user speaks last
    tools: str = (
        "never"  # or "variable"; or as JSON text, in the variable "functions" or the "system" message
    )
    needs_descriptions: bool = False
    takes_parts: bool = True  # a list as the content
    reasoning_key: str = "reasoning_content"  # or "content", for a part of type thinking
    writes_calls: bool = False
    writes_several_calls: bool = False
    writes_results: bool = False
    arguments_as_text: bool = False
    null_content: bool = False  # beside calls
    short_ids: bool = False


@dataclass(frozen=True)
class ChatFormat:
    reasoning: ReasoningFormat | None = None
    content_opening: str = ""
    content_closing: str = ""
    calls: CallFormat | None = None
    traits: TemplateTraits = field(default_factory=TemplateTraits)

    def __post_init__(self) -> None:
        _check(self)
