import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specc import SpeccError
from specc.cli.arguments import parse_ids
from specc.tools.prompts import files, prompt_files, read_prompts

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


def test_runs_of_carriage_returns(read):
    entries = read("a\r\r\nb" + "\r" * 1_000_000 + "c", "prompts.txt")
    assert [each.origin.rpartition(" ")[2] for each in entries] == ["1", "2", "1000002"]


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
        ('"a"\n{"conversations": [{"from": "human"}]}', 'line 2: "conversations" must be'),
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


def test_answers_in_every_form(read):
    user, reply = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]
    records = [
        {"prompt": "Hi", "response": "Ho"},
        {"prompt": "Hi", "answer": 42},
        {"ids": [1], "answer": [2, 3]},
        {"messages": [user, reply]},
        {"id": "x", "conversations": turns},
        {"conversations": [*turns, turns[0]]},
    ]
    assert [(each.prompt, each.answer) for each in read(json.dumps(records))] == [
        *[("Hi", "Ho"), ("Hi", None), ([1], [2, 3])],
        *[([user], "Ho"), ([user], "Ho"), ([user, reply, user], None)],
    ]


@seeded
@given(
    st.lists(st.text('ab,;"\t\né=').map(str.strip).filter(bool), min_size=1, max_size=4),
    st.sampled_from([["Prompt"], ["", "prompt", "category"], ["id", " Question "]]),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["", "\r\n", "sep={}\r\n"]),
)
def test_csv_reads_the_same_however_it_was_saved(read, texts, header, delimiter, quoting, encoding, preamble):
    file = io.StringIO()
    rows = [[text] if len(header) == 1 else ["7", text] for text in texts]
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows, [""] * len(header)])
    data = (preamble.format(delimiter) + file.getvalue()).encode(encoding)
    assert [entry.prompt for entry in read(data, "prompts.csv")] == texts


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "has no prompts"),
        ("category,prompt\n", "has no prompts"),
        ("\nWhy is the sky blue?\n", 'line 2: no column is named "prompt"'),
        ("chat,Hi\nquestion,Why?\nchat,Ho", 'line 1: no column is named "prompt"'),
        ("My prompts,\n,\nid,prompt\n1,a\n2,", "line 5: .* not blank"),
        ("prompt,Prompt\na,b", "line 1: two columns"),
        ('prompt,category\n"a\nb",c\nHi, you,chat', "line 4: 3 cells under 2 columns"),
        ('prompt\na\n"b\nc', "line 3: a quote is not closed"),
        ("id,prompt\n1,a\n2", "line 3: .* not blank"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(read, data, message):
    with pytest.raises(SpeccError, match=message):
        read(data, "prompts.csv")


@pytest.mark.parametrize("opening", ["", "```\n", "```csv\n"])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.csv", "question\na\nb"),
        ("p.csv", "id,prompt\n1,a\n2,b"),
        ("p.txt", "a\nb"),
        ("p.jsonl", '"a"\n"b"'),
    ],
)
def test_a_markdown_fence_is_no_prompt(read, opening, name, data):
    assert [each.prompt for each in read(f"{opening}{data}\n```\n", name)] == ["a", "b"]


def test_a_fence_inside_a_prompt_is_kept(read):
    prompt = "Explain:\n```\nx\n```"
    assert read(f'prompt\n"{prompt}"', "p.csv")[0].prompt == read(json.dumps(prompt))[0].prompt == prompt


def test_a_folder_gives_its_prompt_files(tmp_path):
    with pytest.raises(SpeccError, match="has no prompt files"):
        prompt_files(tmp_path)
    for name in ("b.csv", "a.jsonl", ".partial-c.jsonl", "notes.pdf"):
        (tmp_path / name).touch()
    assert [each.name for each in prompt_files(tmp_path)] == ["a.jsonl", "b.csv"]


def test_workbooks_and_missing_files_are_refused(read, tmp_path):
    with pytest.raises(SpeccError, match="save it as CSV"):
        read("PK", "prompts.xlsx")
    with pytest.raises(SpeccError, match="No such file"):
        read_prompts(tmp_path / "missing.txt")


@pytest.mark.parametrize(("limit", "message"), [("MAX_PROMPTS", "more than 2"), ("MAX_FILE_BYTES", "larger")])
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(files, limit, 2)
    with pytest.raises(SpeccError, match=message):
        read("a\nb\nc", "prompts.txt")


@seeded
@given(st.binary() | st.text('{}[]":, \n1promptids'), st.sampled_from(["", "prompt,a\n"]))
def test_any_file_gives_prompts_or_one_line(read, data, header):
    data = header + data if isinstance(data, str) else header.encode() + data
    try:
        assert all(entry.prompt for entry in read(data, "p.csv" if header else "p.jsonl"))
    except SpeccError as error:
        assert "\n" not in str(error)


@seeded
@given(st.lists(st.integers(0, 10**6)), st.sampled_from([",", ", ", " "]), st.sampled_from(["{}", "[{}]"]))
def test_ids_parse_as_people_paste_them(ids, separator, brackets):
    assert parse_ids(brackets.format(separator.join(map(str, ids))), "--ids") == ids
