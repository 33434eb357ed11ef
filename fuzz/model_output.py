"""From tokens to reasoning, content and calls: the same however rounds cut them, and with no text lost."""

from itertools import cycle, groupby
from pathlib import Path
from typing import Any

from scripted import byte_tokenizer

from fuzz.cases import UNDAMAGED, Case, choice, damaged, strict_json, unless_refused
from specc.runtime.artifact.chat_format import (
    CallFormat,
    CallStart,
    ChatFormat,
    ReasoningFormat,
    TaggedArguments,
)
from specc.runtime.engine.generation import Generation
from specc.runtime.options import Limits, Options, parse_options
from specc.runtime.text.events import Event
from specc.runtime.text.markup import HERMES, LLAMA, MARKERS, THINK, written
from specc.runtime.text.parsing import AnswerStart, Parser
from specc.runtime.text.tokenizer import Tokenizer

_XML = TaggedArguments("\n<arg=", "\n<arg=", ">\n", "\n</arg>", ">\n", "\n</arg>")
_QUOTED = TaggedArguments("", ",", ":<q>", "<q>", ":", "", quote="<q>")
_CHANNEL = CallStart("to=", "<c>work {id}<m>", False), CallStart("<c>work to=", " {id}<m>", False)
_FORMATS = (
    ChatFormat(calls=HERMES),
    ChatFormat(calls=LLAMA),
    ChatFormat(calls=CallFormat((CallStart("<fn=", ">"),), "\n</fn>\n<fn=", "\n</fn>", _XML)),
    ChatFormat(None, "<r>", "</r>", CallFormat((CallStart("<fn>", "{"),), "}</fn><fn>", "}</fn>", _QUOTED)),
    ChatFormat(
        ReasoningFormat("<c>aside<m>", "<e>me", True), "<c>reply<m>", "", CallFormat(_CHANNEL, None, "")
    ),
)
_FUNCTIONS = [{"name": "f", "parameters": {"properties": {"s": {"type": "string"}, "x": {"type": "array"}}}}]
_ARGUMENTS = {"s": 'é"\\', "x": [1.5, "</tool_call>", {"k": None}], "any": True}
WORDS = (
    *MARKERS,
    "</",
    "<tool",
    "</thi",
    '"name"',
    "<q>",
    "</arg>",
    "<fn=f>",
    "</r>",
    "None",
    "1e999",
    "\n\n",
)
_LONGEST = 512  # bytes; benchmarks/limits.py tries long outputs
_TOKENIZER = Tokenizer(byte_tokenizer())
_LIMITS = Limits(258, 1 << 20, max_draft_tokens=1, max_tree_tokens=1, end_ids=(), has_tokenizer=True)


def seeds(scratch: Path) -> list[Case]:
    cases = []
    for number, chat in enumerate(_FORMATS):
        assert chat.calls
        reasoning, count = chat.reasoning or THINK, 1 if chat.calls.between is None else 2
        outputs = [
            [reasoning.opening, "\nHm 語.\n", reasoning.closing, chat.content_opening, "\n\nYes. END no 😀"],
            ["Hm", reasoning.closing, written([("f", _ARGUMENTS)] * count, chat.calls)],
        ]
        cases += [
            {"pieces": pieces, "reasons": bool(i), "format": number, "stop": ["END", "語!"], "rounds": [1, 5]}
            | UNDAMAGED
            for i, pieces in enumerate(outputs)
        ]
    return cases


def check(case: Case, scratch: Path) -> bool:
    data = damaged("".join(map(str, case["pieces"])).encode(errors="replace"), case)[:_LONGEST] or b" "
    text = data.decode(errors="replace")
    start = AnswerStart(choice(_FORMATS, case["format"]), "reasoning" if case["reasons"] else "open")
    rounds = [abs(each) % 64 + 1 for each in case["rounds"] if isinstance(each, int)] or [2]

    def parsed(pieces: Any, whole: str = text) -> list[Event]:
        parser, events = Parser(start, _FUNCTIONS), []
        for piece, is_last in [*((each, False) for each in pieces), ("", True)]:
            events += (new := parser.push(piece, is_last))
            spanned = [whole[each.start : each.stop] for each in parser.content_spans]
            assert spanned == [value for kind, value in new if kind == "content"], "a span is misplaced"
        assert parser.position == len(whole), "the end was not read"
        return _joined(events)

    pieces = _generated(data, rounds, parse_options({}, _LIMITS), start)
    assert "".join(pieces) == text
    events = parsed([text])
    assert events == parsed(pieces) == parsed(text), "the cuts changed the result"
    _account_for(text, events, start)
    if not any(marker in text for marker in ("<", ">")):  # any such text survives as an argument
        call = start.reasoning.closing * bool(case["reasons"]) + written([("f", {"s": text})], start.calls)
        (_, name), (_, arguments) = parsed(call, call)
        assert (name, strict_json(arguments)) == ("f", {"s": text})

    if not (options := unless_refused(parse_options, {"stop": case["stop"]}, _LIMITS)):
        return False
    stopped = "".join(_generated(data, rounds, options, start))
    assert stopped == "".join(_generated(data, [len(data)], options, start))
    assert text.startswith(stopped)
    assert stopped == text or text[len(stopped) :].startswith(options.stop), "it ended at no stop string"
    if not case["reasons"] and "<" not in text:
        assert not any(each in stopped for each in options.stop), "a stop string was let through"
    return True


def _generated(data: bytes, rounds: list[int], options: Options, start: AnswerStart) -> list[str]:
    """A token is a byte."""
    request = options.request(list(b"a:"), _LIMITS.context)
    generation, sizes = Generation(request, _TOKENIZER, options, start), cycle(rounds)
    generation.is_streamed = True
    while not generation.result:
        request.token_ids += data[len(request.token_ids) : len(request.token_ids) + next(sizes)]
        request.finish_reason = "length" if len(request.token_ids) == len(data) else None
        generation.catch_up()
    return generation.pieces


def _joined(events: list[Event]) -> list[Event]:
    joined = list[Event]()
    for kind, run in groupby(events, lambda event: event[0]):
        values = [value for _, value in run]
        joined += [(kind, each.name) for each in values] if kind == "call" else [(kind, "".join(values))]
    return joined


def _account_for(text: str, events: list[Event], start: AnswerStart) -> None:
    """With no call, only markers and the spaces beside them may be in no event."""
    if any(kind == "call" for kind, _ in events):
        return
    kept = "".join("".join(value for _, value in events).split())
    chat, reasoning, rest = start.format, start.reasoning, "".join(text.split())
    markers = reasoning.opening, reasoning.closing, chat.content_opening, chat.content_closing
    assert len(rest) - len(kept) <= sum(len(each) * text.count(each) for each in markers), "text was lost"
    letters = iter(rest)
    assert all(each in letters for each in kept), "text was made up"
