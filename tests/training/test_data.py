import numpy as np
import pytest

from zerolab.training.contract import ModelSource, RunError, RunSpec
from zerolab.training.data import Schedule, Tokenised, tokenise
from zerolab.training.rows import MAX_LINE_CHARACTERS, read_rows

TEXTS = ["première ligne", "第二\u2028行", "third"]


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


class Numbers:
    eos_token_id = 0

    def __call__(self, texts, **_):
        return {"input_ids": [[int(word) for word in text.split()] for text in texts]}


def schedule(folder, batch, **run):
    defaults = {"epochs": 1, "steps": None, "seed": 0, "checkpoint_steps": 1, "pods": None}
    model = ModelSource(name="m", kind="hub")
    spec = RunSpec(
        name="a",
        model=model,
        data="d",
        workers=1,
        accelerator="cpu",
        sequence_length=3,
        **defaults | run,
    )
    plan = Schedule(folder, spec, batch)
    return [[row.tolist() for row in plan.rows(step + 1)] for step in range(plan.steps)]


def test_rows_end_with_the_end_token_unless_they_are_cut(tmp_path):
    (tmp_path / "d.txt").write_text("1\n2 2\n3 3 3\n4 0\n")
    assert tokenise(tmp_path / "d.txt", Numbers(), 3, tmp_path) == Tokenised(rows=4, truncated=1)
    assert sorted(schedule(tmp_path, 4)[0]) == [[1, 0], [2, 2, 0], [3, 3, 3], [4, 0]]


def test_each_epoch_has_every_row_once_in_an_order_that_the_seed_decides(tmp_path):
    (tmp_path / "d.txt").write_text("\n".join(map(str, range(1, 11))))
    tokenise(tmp_path / "d.txt", Numbers(), 3, tmp_path)
    steps = schedule(tmp_path, 8, epochs=2)
    assert [len(step) for step in steps] == [8, 8, 4]
    first, second = np.concatenate(steps)[:, 0].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(1, 11))
    assert first != second
    assert schedule(tmp_path, 8, steps=2) == steps[:2] != schedule(tmp_path, 8, steps=2, seed=1)
