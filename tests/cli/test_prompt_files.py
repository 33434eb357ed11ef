import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specc import SpeccError, prompts
from specc.cli.arguments import parse_ids
from specc.prompts import read_prompts

seeded = settings(derandomize=True, deadline=None, max_examples=150)
texts = st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=4)
LAYOUTS = [
    lambda records: "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records),
    lambda records: "\n".join(json.dumps(record, indent=2) for record in records) + "\n",
    lambda records: json.dumps(records, indent=1, ensure_ascii=False),
    lambda records: json.dumps([record["prompt"] for record in records]),
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(data, name="prompts.jsonl"):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_prompts(folder / name)

    return read


@seeded
@given(
    texts,
    st.sampled_from(LAYOUTS),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["prompts.jsonl", "prompts.txt"]),
)
def test_json_reads_the_same_however_it_was_saved(read, texts, layout, encoding, newline, name):
    data = layout([{"prompt": text} for text in texts]).replace("\n", newline).encode(encoding)
    assert [entry.prompt for entry in read(data, name)] == texts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_plain_text_has_one_prompt_a_line(read, encoding):
    entries = read("[INST] Café?\r\n\r\n  {x} or\u2028y \r\n".encode(encoding), "prompts.txt")
    assert [entry.prompt for entry in entries] == ["[INST] Café?", "{x} or\u2028y"]
    assert entries[1].origin.endswith("line 3")


def test_ids_messages_and_categories(read):
    entries = read('{"ids": [1, 2], "category": "math", "id": 7}\n{"messages": [{"role": "user"}]}')
    found = [(entry.prompt, entry.category) for entry in entries]
    assert found == [([1, 2], "math"), ([{"role": "user"}], "uncategorized")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "has no prompts"),
        ('{"prompt": "a"}\n{"prompt": "b"\n', "line 2: not valid JSON"),
        ('{"prompt": "a"}\n\n{"text": "b"}', "line 3: expected an object"),
        ('{"prompt": "a", "ids": [1]}', "exactly one"),
        ('["a", 5]', "item 2: expected"),
        ('{"prompt": " "}', "not blank"),
        ('{"ids": [1, true]}', "whole numbers"),
        ('{"messages": []}', "list of objects"),
        ('{"prompt": "a", "category": []}', '"category" must be text'),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (b'"a"\n"caf\xe9"', "line 2: not valid UTF-8"),
        (b"PK\x03\x04 an archive\0", "is not text"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, data, message):
    with pytest.raises(SpeccError, match=message):
        read(data)


def test_tables_and_missing_files_are_refused(read, tmp_path):
    with pytest.raises(SpeccError, match="is a table"):
        read("category,prompt\n", "prompts.csv")
    with pytest.raises(SpeccError, match="No such file"):
        read_prompts(tmp_path / "missing.txt")


@pytest.mark.parametrize(("limit", "message"), [("MAX_PROMPTS", "more than 2"), ("MAX_FILE_BYTES", "larger")])
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(prompts, limit, 2)
    with pytest.raises(SpeccError, match=message):
        read("a\nb\nc", "prompts.txt")


@seeded
@given(st.binary() | st.text('{}[]":, \n1promptids'))
def test_any_file_gives_prompts_or_one_line(read, data):
    try:
        assert all(entry.prompt for entry in read(data))
    except SpeccError as error:
        assert "\n" not in str(error)


@seeded
@given(st.lists(st.integers(0, 10**6)), st.sampled_from([",", ", ", " "]), st.sampled_from(["{}", "[{}]"]))
def test_ids_parse_as_people_paste_them(ids, separator, brackets):
    assert parse_ids(brackets.format(separator.join(map(str, ids))), "--ids") == ids
