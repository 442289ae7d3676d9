import pytest
from data_files import read_examples

from zerolab.training.data.lines import MAX_LINE_CHARACTERS
from zerolab.training.errors import RunError

TEXTS = ["première ligne", "第二\u2028行", "third"]


def read_rows(file):
    return (text for _, text in read_examples(file, "text")[0])


@pytest.mark.parametrize("name", ["rows.txt", "rows.JSONL"])
@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\n".join(lines).encode(),
        lambda lines: "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig"),
        lambda lines: "".join(f"\n \n{line} \n" for line in lines).encode(),
        lambda lines: b"".join(f"{line}\n".encode("utf-8-sig") for line in lines),
    ],
    ids=["no-last-newline", "windows", "blank-lines", "joined"],
)
def test_however_it_was_saved_the_rows_are_the_same(tmp_path, name, save):
    lines = TEXTS if name.endswith("txt") else [f'{{"id": 1, "text": "{text}"}}' for text in TEXTS]
    (tmp_path / name).write_bytes(save(lines))
    assert list(read_rows(tmp_path / name)) == TEXTS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"text": "a"}\n\n{"text": "b"', "line 3, is not JSON"),
        (b'[{"text": "a"}]', "line 1, is not an object"),
        (b'{"prompt": "a"}', r"keys \['prompt'\] but no"),
        (b'{"text": null}', "has null as"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "caf\xe9"}', "save it as UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "save it as UTF-8"),
        (b"\n\n", "has no rows"),
        (b"a" * (MAX_LINE_CHARACTERS + 1), "split it"),
    ],
    ids=range(9),
)
def test_bad_data_is_named(tmp_path, content, words):
    (tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(RunError, match=words):
        list(read_rows(tmp_path / "d.jsonl"))
