"""The speed-up over plain decoding, with and without a schema or a tool, on the same prompts and in turns.

The answers differ, since the grammar changes them. So each kind is compared with its own plain decoding.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from report import print_table, ratios, with_range
from turns import Timed, engines, race, rate

import specc
from specc.runtime.engine.request import Request
from specc.runtime.options import parse_options
from specc.runtime.text.turns import TurnMaker

SHORT, LONG, NUMBER = {"type": "string"}, {"type": "string", "minLength": 80}, {"type": "integer"}


def record(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


# From mostly keys to mostly prose.
TASKS = {
    "Ada Lovelace was born in London in 1815 and was a mathematician. Extract her details.": record(
        full_name=SHORT, birth_city=SHORT, birth_year=NUMBER, occupation=SHORT
    ),
    "Classify this review: 'The kettle broke after two days and nobody answered my emails.'": record(
        sentiment={"enum": ["positive", "neutral", "negative"]}, wants_refund={"type": "boolean"}, topic=SHORT
    ),
    "List three European countries with their capitals.": record(
        countries={"type": "array", "items": record(name=SHORT, capital=SHORT), "minItems": 3}
    ),
    "Give a recipe for pancakes.": record(
        title=SHORT, minutes=NUMBER, ingredients={"type": "array", "items": SHORT}, method=LONG
    ),
    "Explain why the sky is blue.": record(topic=SHORT, explanation=LONG),
}


def constraints(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    tool = {"name": "report", "parameters": schema}
    return {
        "none": {},
        "schema": {"json_schema": schema},
        "tool": {"tools": [tool], "tool_choice": "required"},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    model = specc.load(arguments.artifact)
    maker, names = TurnMaker(model._encoder), {kind: (f"{kind}, plain", kind) for kind in constraints({})}

    def request(prompt: str, options: dict[str, Any]) -> Request:
        usual = {"max_tokens": arguments.max_tokens, "temperature": arguments.temperature, "seed": 0}
        parsed = parse_options(usual | options, model._encoder.limits)
        return maker.turn([{"role": "user", "content": prompt}], parsed).generations()[0].request

    field = engines(model, (name for pair in names.values() for name in pair))
    runs = {name: list[Timed]() for name in field}
    for task, schema in TASKS.items():
        prompt = f"{task} Answer in JSON with the keys {json.dumps(schema['required'])}."
        requests = {
            name: request(prompt, options | {"draft_tokens": drafts})
            for kind, options in constraints(schema).items()
            for name, drafts in zip(names[kind], (0, "auto"), strict=True)
        }
        for name, run in race(field, requests).items():
            runs[name].append(run)

    rows, free = [], rate(runs["none"]) / rate(runs["none, plain"])
    for kind, pair in names.items():
        plain, fast = (runs[name] for name in pair)
        if [each.request.token_ids for each in plain] != [each.request.token_ids for each in fast]:
            raise SystemExit(f"with the constraint {kind!r}, speculation changed the output")
        each = ratios(*([rate([run]) for run in side] for side in (fast, plain)))
        tokens = sum(run.decoded for run in fast) / sum(len(run.request.verifications) for run in fast)
        gain = rate(fast) / rate(plain)
        speeds = (f"{rate(side):.1f}" for side in (plain, fast))
        rows.append([kind, *speeds, f"{tokens:.2f}", with_range(gain, each), f"{gain / free:.0%}"])
    print_table(["Constraint", "Plain, tokens/s", "Speculative", "Tokens a round", "Speed-up", "Kept"], rows)


if __name__ == "__main__":
    main()
