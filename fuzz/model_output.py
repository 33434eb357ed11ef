"""From tokens to reasoning, content and calls: the same however rounds cut them, and with no text lost."""

import json
from itertools import cycle, groupby
from pathlib import Path
from typing import Any

from scripted import byte_tokenizer

from fuzz.cases import UNDAMAGED, Case, choice, damaged, strict_json, unless_refused
from specc.runtime.engine.generation import Generation
from specc.runtime.options import Limits, Options, parse_options
from specc.runtime.text.parsing import CALL_END, CALL_START, MARKERS, THINK_END, THINK_START, Parser, Part
from specc.runtime.text.tokenizer import Tokenizer

WORDS = (*MARKERS, "</", "<tool", "</thi", '"name"', '"parameters"', '{"name": "f"}', "NaN", "1e999", "\n\n")
_LONGEST = 512  # bytes; benchmarks/limits.py tries long outputs
_TOKENIZER = Tokenizer(byte_tokenizer())
_LIMITS = Limits(258, 1 << 20, max_draft_tokens=1, max_tree_tokens=1, end_ids=(), has_tokenizer=True)


def seeds(scratch: Path) -> list[Case]:
    call = json.dumps({"name": "f", "arguments": {"x": [1.5, "é" + CALL_END]}}, ensure_ascii=False)
    outputs = [
        [THINK_START, "\nHm 語.\n", THINK_END, "\n\nYes. END no"],
        ["Hm", THINK_END, "One", CALL_START, call, CALL_END, "\n", CALL_START, call, CALL_END],
        [" ", call.replace("arguments", "parameters")],
        [CALL_START, '{"name": "g"}', CALL_END, " and 😀"],
    ]
    return [
        {"pieces": pieces, "reasons": i == 1, "format": int(i == 2), "stop": ["END", "語!"], "rounds": [1, 5]}
        | UNDAMAGED
        for i, pieces in enumerate(outputs)
    ]


def check(case: Case, scratch: Path) -> bool:
    data = damaged("".join(map(str, case["pieces"])).encode(errors="replace"), case)[:_LONGEST] or b" "
    text, is_reasoning = data.decode(errors="replace"), case["reasons"]
    rounds = [abs(each) % 64 + 1 for each in case["rounds"] if isinstance(each, int)] or [2]

    def parsed(pieces: Any) -> list[Part]:
        parser = Parser(is_reasoning, {"f"}, choice(("hermes", "llama"), case["format"]))
        parts = []
        for piece, is_last in [*((each, False) for each in pieces), ("", True)]:
            parts += (new := parser.push(piece, is_last))
            spanned = [text[each.start : each.stop] for each in parser.content_spans]
            assert spanned == [value for kind, value in new if kind == "content"], "a span is misplaced"
        return _joined(parts)

    pieces = _generated(data, rounds, parse_options({}, _LIMITS), is_reasoning)
    assert "".join(pieces) == text
    parts = parsed([text])
    assert parts == parsed(pieces) == parsed(text), "the cuts changed the result"
    _account_for(text, parts, is_reasoning)

    if not (options := unless_refused(parse_options, {"stop": case["stop"]}, _LIMITS)):
        return False
    stopped = "".join(_generated(data, rounds, options, is_reasoning))
    assert stopped == "".join(_generated(data, [len(data)], options, is_reasoning))
    assert text.startswith(stopped)
    assert stopped == text or text[len(stopped) :].startswith(options.stop), "it ended at no stop string"
    if not is_reasoning and THINK_START not in text:
        assert not any(each in stopped for each in options.stop), "a stop string was let through"
    return True


def _generated(data: bytes, rounds: list[int], options: Options, is_reasoning: bool) -> list[str]:
    """A token is a byte."""
    request = options.request(list(THINK_START.encode() if is_reasoning else b"a:"), _LIMITS.context)
    generation, sizes = Generation(request, _TOKENIZER, options, is_chat=True), cycle(rounds)
    generation.is_streamed = True
    while not generation.result:
        request.token_ids += data[len(request.token_ids) : len(request.token_ids) + next(sizes)]
        request.finish_reason = "length" if len(request.token_ids) == len(data) else None
        generation.catch_up()
    return generation.pieces


def _joined(parts: list[Part]) -> list[Part]:
    runs = [(kind, [value for _, value in run]) for kind, run in groupby(parts, lambda part: part[0])]
    return [(kind, x) for kind, values in runs for x in (values if kind == "call" else ["".join(values)])]


def _account_for(text: str, parts: list[Part], is_reasoning: bool) -> None:
    """Only markers, and the spaces beside them, may be in no part."""
    if is_reasoning or text.lstrip().startswith(THINK_START):
        thought, _, text = text.lstrip().removeprefix(THINK_START * (not is_reasoning)).partition(THINK_END)
        assert (parts.pop(0)[1] if thought.strip() else "") == thought.lstrip(), "reasoning was lost"
        text = text.lstrip()
    for kind, value in parts:
        if kind == "content":
            assert text.startswith(value), "content was lost"
            text = text[len(value) :]
        else:
            call, end = json.JSONDecoder().raw_decode(text := text.lstrip().removeprefix(CALL_START).lstrip())
            assert strict_json(value["arguments"]) == call.get("arguments", call.get("parameters", {}))
            text = text[end:].lstrip().removeprefix(CALL_END).lstrip()
    assert not text, "the end was lost"
