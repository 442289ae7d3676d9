import pytest

from zerolab.errors import UsageError
from zerolab.infer.prompts import MAX_FILE_BYTES, read_prompts

USER = '{"role": "user", "content": "é, b"}'


def read(folder, name, content):
    (file := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(file)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffé, b\r\n\r\n"),
        ("prompts", "é, b"),
        ("a.jsonl", '{"prompt": "é, b", "id": 7}\n\n'),
        ("a.jsonl", f'{{"messages": [{USER}]}}'),
        ("a.jsonl", f'{{"messages": [{USER}, {{"role": "assistant", "content": "held out"}}]}}'),
        ("a.json", '[\n {"prompt": "é, b"}\n]'),
        ("a.csv", '\ufeffid,Prompt,system\r\n7,"é, b",\r\n,,\r\n'),
        ("a.CSV", "id;prompt\n7;é, b\n"),
        ("a.csv", "prompt\né, b\n"),
        ("a.jsonl", f'{{"messages": [{USER.replace("user", " User")}]}}'),
        ("a.jsonl", '{"Prompt": "é, b"}'),
        ("a.tsv", f"id\tmessages\n7\t[{USER}]\n"),
        ("a.tsv", "prompt\tanswer\né, b\tc\n"),
    ],
)
def test_every_kind_of_file_gives_the_same_prompt(tmp_path, name, content):
    [prompt] = read(tmp_path, name, content)
    assert prompt.messages == [{"role": "user", "content": "é, b"}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "\n", "has no prompts"),
        ("a.txt", "é".encode("utf-16"), "save it as UTF-8"),
        ("a.txt", '{"prompt": "a"}', r"line 1, is JSON.*\*\.jsonl"),
        ("a.csv", "question\nwhy\n", 'has no known column; name the columns "prompt"'),
        ("a.csv", "id,prompt\n1,a\n2,\n", "line 3, has an empty"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "a"}', "line 2, has the keys"),
        ("a.jsonl", '{"prompt": 7}\nb', r'(?s)line 1.*not text.*line 2.*like \{"prompt"'),
        ("a.jsonl", '{"messages": [{"role": "user."}]}', 'has "user." as a role'),
        ("a.csv", "```csv\nprompt\na\n```\n", "line 1, is a Markdown code fence"),
        ("a.jsonl", '{"messages": "a"}', 'needs "messages" like'),
        ("a.jsonl", '{"prompt": "\\ud800"}', "cannot be written as JSON"),
        ("a.jsonl", '\n{"prompt": "a", "id": NaN}', 'a.jsonl, line 2, has NaN.* "id".*write null'),
        ("a.json", '[\n{"prompt": "a", "b": [1e999]}]', r'a.json, line 2 \(row 1\), has NaN.* "b"'),
        ("a.jsonl", '{"prompt": null}', 'line 1, has an empty "prompt"'),
        ("a.jsonl", '{"prompt": NaN}', 'line 1, has NaN.* "prompt"'),
        ("a.tsv", 'id\tmessages\n1\t[{"role": "user", "content": NaN}]', "line 2, has NaN"),
        ("a.txt", b"a\ncaf\xe9", "a.txt, line 2, is not UTF-8 text; save it as UTF-8"),
        ("a.csv", b"prompt\na\ncaf\xe9", "a.csv, line 3, is not UTF-8 text; save it as UTF-8"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}', "a.jsonl, line 2, is not UTF-8"),
        ("a.json", b'[\n{"prompt": "\xe9"}]', "a.json, line 2, is not UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as stream:
        stream.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match="split it"):
        read_prompts(tmp_path / "a.txt")
