"""Reading and checking files, which needs no tokenizer."""

import itertools
import json
import subprocess
import sys

import pytest
from data_files import as_lines, as_parquet, as_table, chat, read_examples
from hypothesis import given, settings
from hypothesis import strategies as st

from zerolab.training.contract.data_settings import DataEntry
from zerolab.training.data import readers
from zerolab.training.data.formats import Pair
from zerolab.training.data.validate import MAX_FAULTS, check_file
from zerolab.training.errors import RunError

PAIRS = [Pair("a, b", " c"), Pair('say "d"\nagain', "é; f")]
RECORDS = [{"prompt": pair.prompt, "completion": pair.answer} for pair in PAIRS]


def turn_with(index, **keys):
    record = chat("a", "b")
    record["messages"][index] |= keys
    return record


def read(file, content, data_format=None):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(file, data_format)[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.json", as_lines(RECORDS)),
        ("d.json", json.dumps(RECORDS)),
        ("d.json", "".join(json.dumps([record], indent=2) for record in RECORDS)),
        ("d.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("d.csv", "sep=;\n" + as_table(RECORDS, ";") + ";\n;\n"),
        ("d.csv", "Our data,\n\n" + as_table(RECORDS).replace("prompt", " Prompt ")),
        ("d.csv", "Our data, March\n" + as_table(RECORDS)),
        ("d.csv", "Text\nExported,today\n" + as_table([{"id": "1", **row} for row in RECORDS])),
        ("d.csv", "".join("\ufeff" + as_table([record]) for record in RECORDS)),
        ("d.csv", 'prompt, completion\n"a, b", " c"\n"say ""d""\nagain", é; f\n'),
        ("d.csv", as_table([{"": "1", **record} for record in RECORDS], "\t")),
    ],
    ids=[
        *("lines", "one-line", "joined-arrays", "from-jq"),
        *(
            "semicolons",
            "title",
            "title-with-comma",
            "title-of-two-lines",
            "joined-tables",
            "spaced",
            "tabs-and-index",
        ),
    ],
)
def test_the_layout_of_a_file_does_not_change_its_rows(tmp_path, name, content):
    assert [example for _, example in read(tmp_path / name, content, "completion")] == PAIRS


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
        ("d.csv", "question,answer\na,b\n", "line 1, is 'question,answer', which has no known"),
        ("d.csv", ",question,kind\n1,a,text\n2,b,image\n", "line 1, .* has no known column"),
        ("d.csv", "question,kind,\nWhy?,a,text\n", "line 1, .* has no known column"),
        ("d.csv", "kind\nimage\ntext\nimage\n", "line 1, .* has no known column"),
        ("d.csv", 'id,body\n1,"a\n\ntext\nb"\n', "line 1, .* has no known column"),
        ("d.csv", "id,tags\n1,a;text;b\n2,c\n", "line 1, .* has no known column"),
        ("d.csv", "id,kind,type\n1,prompt,completion\n", "line 1, .* has no known column"),
        ("d.csv", "prompt,id,completion\na,1\n", r"line 2, has 2 cell\(s\), .* add the missing"),
        ("d.txt", "prompt\tcompletion\na\tb\n", r"line 1, is a table's header, .*\*\.csv"),
        ("d.txt", as_lines([{"response": "a", "answer": "b"}]), r"line 1, is JSON, .*\*\.jsonl"),
        ("d.txt", json.dumps(RECORDS, indent=1), r"line 1, is JSON, .*\*\.json"),
        ("d.jsonl", as_lines([{"text": "a", "Text": "b"}]), 'two columns "text"'),
        ("d.jsonl", as_lines([{"text": "a", "label": True}]), r"columns: \{label: null\}"),
        ("d.jsonl", as_lines([{**RECORDS[0], "label": 1}]), 'has 1 as its "label", and it is unc'),
        ("d.csv", "prompt,completion,label\na,b,TRUE\nc,d\n", 'line 3, has "" as its "label"'),
        ("d.jsonl", as_lines([{**RECORDS[0], "weight": 0.5}]), 'has 0.5 as its "weight"'),
        ("d.jsonl", as_lines([{"text": "Why?", "answer": "So."}]), "that is not part of it"),
        ("d.jsonl", as_lines([{"prompt": "a", "answer": "b", "response": "c"}]), "which is meant"),
        ("d.jsonl", as_lines([turn_with(1, weight=2)]), 'has 2 as the "weight" of message 2'),
        ("d.jsonl", as_lines([turn_with(0, train=True)]), "only the assistant's turns"),
        ("d.jsonl", as_lines([turn_with(1, rejected="c")]), "as preference data has"),
        ("d.jsonl", as_lines([turn_with(1, tool_calls=[{"name": "f", "args": {}}])]), "a call in"),
        ("d.jsonl", as_lines([turn_with(1, train=False)]), "no rows but 1 marked as not to be"),
        ("d.csv", "text,Text\na,b\n", 'two columns "text"'),
        ("d.csv", 'text,id\n"a\nb",1\nc, d,2\n', r"line 4, has 3 cell\(s\), and the header 2"),
        ("d.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3, has a quote"),
        ("d.csv", "text,id\n".encode("utf-16"), "save it as UTF-8"),
        ("d.csv", "messages,id\nhello,1\n", 'line 2, has "hello" as its "messages"'),
        ("d.csv", "prompt,completion\na,\n", r"no rows but 1 with no text or no answer \(line 2"),
        ("d.jsonl", as_lines([RECORDS[0], {"prompt": "a"}]), 'line 2, .* no "completion"'),
        ("d.jsonl", as_lines([{"prompt": "a", "completion": [1]}]), "has 1 as message 2"),
        ("d.jsonl", as_lines([chat("a", "\ud83d")], escaped=True), "half of a character"),
        ("d.jsonl", as_lines([chat([{"type": "image"}], "b")]), "content of message 1"),
        ("d.jsonl", as_lines([chat("a", "b")]).replace("assistant", "bot"), "role of message 2"),
        ("d.jsonl", as_lines([{"messages": ["a"]}]), 'has "a" as message 1'),
        ("d.parquet", "text\na\n", "not Parquet"),
        ("d.parquet", "", "not Parquet"),
    ],
    ids=itertools.count(),
)
def test_bad_data_is_named_by_line(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(RunError, match=words):
        check_file(tmp_path / name, DataEntry(path=name))


def test_faults_come_together_up_to_a_limit(tmp_path):
    with pytest.raises(RunError, match=r"(?s)has 3 bad rows\n  line 2,.*line 4,.*line 5,"):
        read(tmp_path / "d.jsonl", '{"text": "a"}\nb\n\n{"txt": "c"}\n{"text": 4}\n')
    with pytest.raises(RunError, match=f"has {MAX_FAULTS} or more bad rows") as caught:
        read(tmp_path / "d.jsonl", "b\n" * 1000)
    assert (
        str(caught.value)
        .splitlines()[1]
        .startswith("  line 1, line 2, line 3, line 4, line 5, ..., is")
    )


def test_text_wins_over_other_keys_unless_the_format_is_given(tmp_path):
    content = as_lines([{**RECORDS[0], "text": "a, b c"}])
    assert read(tmp_path / "d.jsonl", content) == [("line 1", "a, b c")]
    assert read(tmp_path / "d.jsonl", content, "completion") == [("line 1", PAIRS[0])]


def test_a_title_above_a_lone_column_is_skipped_and_named(tmp_path):
    (file := tmp_path / "d.csv").write_text("Our notes\ntext\na\n")
    found, reading = read_examples(file)
    assert (found, reading.notes()) == ([("line 3", "a")], ["1 skipped, above the header: line 1"])


def test_cells_that_spell_our_keys_are_data(tmp_path):
    found = read(tmp_path / "d.csv", "text,kind\ntext,text\nprompt,completion\n")
    assert found == [("line 2", "text"), ("line 3", "prompt")]


def test_lines_that_a_stray_quote_may_have_joined_are_named(tmp_path):
    (file := tmp_path / "d.csv").write_text('prompt,completion\n"a,b\nc 27",d\n')
    [note] = read_examples(file)[1].notes()
    assert "each of its lines would be a whole row: line 2" in note


@pytest.mark.parametrize(
    ("record", "columns", "unread"),
    [
        (
            {"question": "Q", "Answer ": "A", "id": 1},
            {"prompt": "Question", "completion": "answer"},
            "id",
        ),
        ({"prompt": "Q", "response": "A", "id": 1}, None, "id"),
        ({"input": "Q", "output": "A", "id": 1}, None, "id"),
        ({"prompt": "Q", "completion": "A", "label": 3}, {"label": None}, "label"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"completion": "chosen"}, "rejected"),
        ({"prompt": "Q", "completion": "B", "best": "A"}, {"completion": "best"}, "completion"),
    ],
)
def test_columns_are_mapped_and_the_others_are_named(tmp_path, record, columns, unread):
    for name, content in ("d.jsonl", as_lines([record])), ("d.csv", as_table([record])):
        (tmp_path / name).write_text(content)
        [(_, pair)], reading = read_examples(tmp_path / name, columns=columns)
        assert (pair.prompt, pair.answer) == ("Q", "A")
        assert reading.notes() == [f'columns that are not read: "{unread}"']


def test_a_mapped_column_that_no_row_has_is_refused(tmp_path):
    (file := tmp_path / "d.jsonl").write_text(as_lines(RECORDS))
    with pytest.raises(RunError, match='has no column "pasage", which columns names for context'):
        read_examples(file, columns={"context": "pasage"})


def test_files_are_checked_without_the_training_libraries(tmp_path):
    (tmp_path / "d.csv").write_text(as_table(RECORDS), "utf-8")
    (tmp_path / "d.parquet").write_bytes(as_parquet(RECORDS))
    script = (
        "import sys, pathlib; sys.modules.update(dict.fromkeys(['numpy', 'pyarrow', 'datasets']));"
        "from zerolab.training.data.validate import DataEntry, check_file;"
        "[check_file(file, DataEntry(path='d')) for file in pathlib.Path(sys.argv[1]).iterdir()]"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
