"""The Python API and the command line under a grammar, on the real engine."""

import json

import pytest
from server_kit import HELLO

from specc.cli import main

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "초록"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["colour", "count"],
    "additionalProperties": False,
}
OPTIONS = {"json_schema": SCHEMA, "temperature": 1, "seed": 3}


def test_the_compile_stores_the_format(local):
    assert local.artifact.metadata.chat_format.reasoning.closing == "</think>"


def test_a_schema_holds_with_any_drafts_and_in_the_command(local, tmp_path, capsys, monkeypatch):
    plain = local.generate(HELLO, draft_tokens=0, **OPTIONS)
    assert json.loads(plain.content).keys() == {"colour", "count"}
    assert local.generate(HELLO, draft_tokens=5, **OPTIONS).text == plain.text
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = ["--json-schema", str(path), "--temperature", "1", "--seed", "3", "--threads", "1"]
    monkeypatch.setattr("sys.stdin", None)
    assert main(["run", str(local.artifact.path), "Hello", *flags]) == 0
    assert capsys.readouterr().out == plain.text + "\n"
    path.write_text("{")
    assert main(["run", str(local.artifact.path), "Hello", *flags]) == 1


def test_an_interrupted_round_takes_the_grammar_back_too(local, monkeypatch):
    stream, step = local.stream(HELLO, draft_tokens=0, **OPTIONS), local._engine.step

    def interrupted():
        step()
        raise KeyboardInterrupt

    text = next(stream)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(local._engine, "step", interrupted)
        local.generate("Another")
    assert text + "".join(stream) == local.generate(HELLO, **OPTIONS).text
