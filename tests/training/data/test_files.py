"""Reading and checking files, which needs no tokenizer."""

import itertools
import json
import subprocess
import sys

import pytest
from data_files import as_lines, as_parquet, as_table, chat
from hypothesis import given, settings
from hypothesis import strategies as st

from zerolab.training.data import readers
from zerolab.training.data.formats import Pair
from zerolab.training.data.validate import MAX_FAULTS, Reading, check_file
from zerolab.training.errors import RunError

PAIRS = [Pair("a, b", " c"), Pair('say "d"\nagain', "é; f")]
RECORDS = [{"prompt": pair.prompt, "completion": pair.answer} for pair in PAIRS]


def read(file, content, data_format=None):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Reading(str(file), data_format).examples(readers.read_records(file)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.json", as_lines(RECORDS)),
        ("d.json", json.dumps(RECORDS)),
        ("d.json", "".join(json.dumps([record], indent=2) for record in RECORDS)),
        ("d.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("d.csv", "sep=;\n" + as_table(RECORDS, ";") + ";\n;\n"),
        ("d.csv", "Our data,\n\n" + as_table(RECORDS).replace("prompt", " Prompt ")),
        ("d.csv", "".join("\ufeff" + as_table([record]) for record in RECORDS)),
        ("d.csv", 'prompt, completion\n"a, b", " c"\n"say ""d""\nagain", é; f\n'),
        ("d.csv", as_table([{"": "1", **record} for record in RECORDS], "\t")),
    ],
    ids=[
        *("lines", "one-line", "joined-arrays", "from-jq"),
        *("semicolons", "title", "joined-tables", "spaced", "tabs-and-index"),
    ],
)
def test_the_layout_of_a_file_does_not_change_its_rows(tmp_path, name, content):
    assert [example for _, example in read(tmp_path / name, content)] == PAIRS


def test_a_table_of_one_column_needs_no_quotes_around_commas(tmp_path):
    found = read(tmp_path / "d.csv", 'text\na, b; c\n"d\n""e"""\n')
    assert found == [("line 2", "a, b; c"), ("line 3", 'd\n"e"')]


@settings(max_examples=60)
@given(
    texts=st.lists(st.text('a[]{},"\\\n é\U0001f600', max_size=30), min_size=1, max_size=8),
    indent=st.sampled_from([None, 1]),
    piece=st.integers(1, 40),
)
def test_an_array_is_the_same_wherever_its_pieces_end(tmp_path_factory, texts, indent, piece):
    texts = [f"x{text}" for text in texts]
    content = json.dumps([{"text": text} for text in texts], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_PIECE_CHARACTERS", piece)
        found = read(tmp_path_factory.getbasetemp() / "pieces.json", content)
    lines = [2 + 3 * index if indent else 1 for index in range(len(texts))]
    places = [f"line {line} (row {row})" for row, line in enumerate(lines, 1)]
    assert found == list(zip(places, texts, strict=True))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("d.txt", b"a\nb\ncaf\xe9\n", "line 3, is not UTF-8"),
        ("d.json", b'[\n{"text": "a"},\n{"text": "\xe9"}]', "line 3, is not UTF-8"),
        ("d.json", '[\n{"text": "a"},\n{"text":\n b}]', r"line 4, is not JSON \(.*in row 2"),
        ("d.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3, .* comma is missing"),
        ("d.json", '[\n{"text": "a"},\n', "cut short"),
        ("d.json", '[{"text": "a"}', "cut short"),
        ("d.json", '[{"text": "a"}, "b"]', r"line 1 \(row 2\), is not an object"),
        ("d.json", '{\n "data": []\n}', r"keys \['data'\] but no"),
        ("d.json", "[" * 100_000, "is not JSON"),
        ("d.json", '[{"text": "' + "a" * 25_000_000, "split it"),
        ("d.json", "[]", "has no rows"),
        ("d.csv", "question,answer\na,b\n", "line 1, is 'question,answer', which lacks a column"),
        ("d.csv", "text,Text\na,b\n", 'two columns "text"'),
        ("d.csv", 'text,id\n"a\nb",1\nc, d,2\n', r"line 4, has 3 cell\(s\), and the header 2"),
        ("d.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3, has a quote"),
        ("d.csv", "text,id\n".encode("utf-16"), "save it as UTF-8"),
        ("d.csv", "messages,id\nhello,1\n", 'line 2, has "hello" as its "messages"'),
        ("d.csv", "prompt,completion\na,\n", r"no rows but 1 with no text or no answer \(line 2"),
        ("d.jsonl", as_lines([RECORDS[0], {"prompt": "a"}]), 'line 2, .* no "completion"'),
        ("d.jsonl", as_lines([{"prompt": "a", "completion": 1.10}]), "give it text, in quotes"),
        ("d.jsonl", as_lines([chat("a", "\ud83d")], escaped=True), "half of a character"),
        ("d.jsonl", as_lines([chat([{"type": "image"}], "b")]), "content of message 1"),
        ("d.jsonl", as_lines([chat("a", "b")]).replace("assistant", "bot"), "role of message 2"),
        ("d.jsonl", as_lines([{"messages": ["a"]}]), 'has "a" as message 1'),
        (
            "d.jsonl",
            as_lines([{"instruction": "a", "output": "b", "history": [["c", "d"]]}]),
            "set data_format: chat",
        ),
        ("d.parquet", "text\na\n", "not Parquet"),
        ("d.parquet", "", "not Parquet"),
    ],
    ids=itertools.count(),
)
def test_bad_data_is_named_by_line(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(RunError, match=words):
        check_file(tmp_path / name, None)


def test_faults_come_together_up_to_a_limit(tmp_path):
    with pytest.raises(RunError, match=r"(?s)has 3 bad rows\n  line 2,.*line 4,.*line 5,"):
        read(tmp_path / "d.jsonl", '{"text": "a"}\nb\n\n{"txt": "c"}\n{"text": 4}\n')
    with pytest.raises(RunError, match=f"has {MAX_FAULTS} or more bad rows") as caught:
        read(tmp_path / "d.jsonl", "b\n" * 1000)
    assert len(str(caught.value).splitlines()) == 1 + MAX_FAULTS


def test_text_wins_over_other_keys_unless_the_format_is_given(tmp_path):
    content = as_lines([{**RECORDS[0], "text": "whole"}])
    assert read(tmp_path / "d.jsonl", content) == [("line 1", "whole")]
    assert read(tmp_path / "d.jsonl", content, "completion") == [("line 1", PAIRS[0])]


def test_files_are_checked_without_the_training_libraries(tmp_path):
    (tmp_path / "d.csv").write_text(as_table(RECORDS), "utf-8")
    (tmp_path / "d.parquet").write_bytes(as_parquet(RECORDS))
    script = (
        "import sys, pathlib; sys.modules.update(dict.fromkeys(['numpy', 'pyarrow', 'datasets']));"
        "from zerolab.training.data.validate import check_file;"
        "[check_file(file, None) for file in pathlib.Path(sys.argv[1]).iterdir()]"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
