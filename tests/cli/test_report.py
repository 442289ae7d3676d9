import json
import re
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from labs import example, plan_of
from recorded import GIB, shared_at, step_line, write_lines, write_memory, write_result
from typer.testing import CliRunner

from zerolab.cli.main import app

RUN = "optimization-run"
ID = "20260102-030405-abcd"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.parts = [], [], []
        self.source = Path(file).read_text()
        self.feed(self.source)
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.parts.append(data)


@pytest.fixture
def contract(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return plan_of(tmp_path, example()).runs[RUN].contract


@pytest.fixture
def folder(tmp_path, contract):
    contract.with_run(pods=None).write(tmp_path / "runs" / RUN / ID / "contract")
    return tmp_path / "runs" / RUN / ID


def zerolab(*arguments):
    return CliRunner().invoke(app, ["report", "lab", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = zerolab(*arguments, "--json")
    assert result.exit_code == 0, result.output
    figures = json.loads(result.stdout, parse_constant=pytest.fail)
    return figures, Page(figures["report_path"])


def test_the_datas_counts_are_there_while_a_run_trains_and_its_notes_stay_text(folder):
    counts = {"rows_read": 9, "rows_kept": 7, "dropped": {"too_long": 2}, "held_out": None}
    counts["notes"] = ['columns that are not read: "<script>"']
    (folder / "data.json").write_text(json.dumps(counts))
    figures, page = report(RUN, "--here")
    assert figures["data"] == counts
    assert "7 of 9 rows kept; dropped 2 longer than sequence_length" in page.text
    assert '"<script>"' in page.text and "script" not in page.tags


def test_a_finished_run_is_one_page_that_asks_for_nothing(folder, contract):
    slow_start = [step_line(step, seconds=(9.0, 9.0)) for step in (1, 2)]
    write_lines(folder / "metrics.jsonl", [*slow_start, *map(step_line, range(3, 11))])
    write_lines(folder / "evaluation.jsonl", [{"step": s, "loss": 3 - s / 8} for s in (0, 10)])
    write_memory(folder, contract, 10)
    write_result(folder, "succeeded")
    figures, page = report("--here")
    keys = ("status", "steps", "loss", "held_out_loss", "tokens", "tokens_per_s")
    assert [figures[key] for key in keys] == ["succeeded", 10, 1.4, 1.75, 10_000, 1000]
    assert Path(figures["report_path"]).name == f"{RUN}-{ID}.html"
    share = 10 * GIB / contract.run.predicted.gpu_allocated_bytes
    assert f"GPU memory peaked at 10.00 GiB for one rank: {share:.0%} of the predicted" in page.text
    assert "64 = 4 workers" in page.text
    assert "The workers are balanced." in page.text
    assert page.tags.count("svg") == 5
    assert page.links == ["data:,"]
    assert not re.search(r"url\(|@import|<script", page.source)


@pytest.mark.parametrize(
    ("steps", "balanced", "words"),
    [
        ([((1.0, 1.04), (500, 500))], True, "takes 2% of the workers' time"),
        ([((1.0, 1.5, 1.0), (500,) * 3)], False, "rank 1 takes 50% longer than the others, which"),
        ([((1.5, 1.0), (700, 500))], False, "as it gets 40% more tokens"),
        ([((1.0, 1.0), (500, 800))], False, "rank 1 gets 60% more tokens"),
        ([((1.0, 0.0), (500, 0))], False, "rank 0 takes"),
        ([((2.0, 1.0), (9, 9)), ((1.0, 2.0), (9, 9))], False, "no single rank is slow"),
        ([((1.0,), (500,))], None, "one worker"),
        ([((1.0,) * 15 + (2.0,), (9,) * 16)], False, "rank 15 takes 100% longer"),
    ],
)
def test_the_verdict_on_the_workers(folder, steps, balanced, words):
    lines = [step_line(n, 10, *steps[n % len(steps)]) for n in range(1, 11)]
    write_lines(folder / "metrics.jsonl", lines)
    figures, page = report(RUN, "--here")
    assert figures["balance"]["balanced"] is balanced
    assert words in page.text


def test_after_a_resume_on_other_workers_only_those_are_compared(folder):
    before = [step_line(n, 10, (1.0, 1.0, 5.0), (9, 9, 9)) for n in range(1, 7)]
    write_lines(folder / "metrics.jsonl", [*before, *map(step_line, range(7, 11))])
    balance = report("--here")[0]["balance"]
    assert (balance["balanced"], len(balance["ranks"])) == (True, 2)


def test_an_error_and_a_files_name_stay_text(folder, contract):
    nasty = '</pre><script>alert("é")</script>{{ 7 * 7 }}'
    contract.with_run(data=nasty).write(folder / "contract")
    write_result(folder, "failed", nasty)
    figures, page = report(ID, "--here")
    assert (figures["status"], figures["steps"], figures["message"]) == ("failed", 0, nasty)
    assert page.text.count(nasty) == 2
    assert "script" not in page.tags
    assert "No step has finished." in page.text


def test_a_submission_by_its_folder(tmp_path, folder):
    line = {"total_steps": 1, "loss": 2.5, "tokens": 80, "seconds": 2, "tokens_per_s": 40}
    write_lines(folder / "metrics.jsonl", [{"step": 1, **line}])
    write_result(folder, "stopped")
    moved = folder.rename(tmp_path / "a copy")
    figures, page = report(moved, "--here", "--output", "old.html")
    assert (figures["status"], figures["tokens_per_s"], figures["memory"]) == ("stopped", 40, None)
    assert "did not record each rank's time" in page.text
    assert (tmp_path / "old.html").exists()


def test_a_run_is_running_only_while_its_command_lives(folder):
    write_lines(folder / "metrics.jsonl", map(step_line, range(1, 4)))
    with (folder / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 4, "tot')
    with FileLock(folder / ".running"):
        figures, page = report("--here")
    assert (figures["status"], figures["steps"], figures["notes"]) == ("running", 3, [])
    assert "7 s left" in page.text
    figures, _ = report("--here")
    assert (figures["status"], figures["message"][:17]) == ("stopped", "It left no result")


def test_what_is_damaged_is_named_and_the_rest_is_shown(folder):
    lines = [step_line(1), step_line(2, loss=float("nan")), step_line(3, loss=None)]
    write_lines(folder / "metrics.jsonl", lines)
    (folder / "memory.json").write_text("{")
    (folder / "contract/run.json").write_text('{"format_version": 3}')
    figures, page = report("--here")
    assert (figures["steps"], len(figures["notes"])) == (3, 3)
    assert "metrics.jsonl: 1 line(s) cannot be read, from line 2." in page.text


def test_many_steps_make_a_small_page_that_keeps_a_spike(folder):
    count = 20_000
    lines = (step_line(n, count, loss=90.0 if n == 7777 else 2.0) for n in range(1, count + 1))
    write_lines(folder / "metrics.jsonl", lines)
    figures, page = report("--here")
    assert (figures["steps"], figures["tokens"]) == (count, count * 1000)
    assert len(page.source) < 100_000
    assert re.search(r"loss Training 0 20 40 60 80 100 ", page.text)


def test_on_the_lab_it_reads_shared_through_the_file_pod(tmp_path, folder, contract, monkeypatch):
    write_lines(folder / "metrics.jsonl", map(step_line, range(1, 11)))
    write_memory(folder, contract, 10)
    kube = SimpleNamespace(find=lambda path: {"status": {}}, items=lambda *_: [])
    monkeypatch.setattr("zerolab.jobs.backends.cluster.connect.connect", lambda stack: kube)
    monkeypatch.setattr("zerolab.jobs.backends.cluster.connect.whoami", lambda kube: "admin")
    monkeypatch.setattr(
        "zerolab.jobs.backends.cluster.connect.open_files", lambda kube: shared_at(tmp_path)
    )
    figures, page = report(RUN)
    assert (figures["status"], figures["tokens_per_s"]) == ("running", 1000)
    assert f"/shared/runs/{RUN}/{ID}" in page.text
    assert "GPU memory peaked at 10.00 GiB" in page.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optimisation-run"], f"did you mean {RUN}?"),
        (["--output", "nowhere/r.html"], "there is no folder nowhere"),
    ],
)
def test_wrong_usage_exits_2_and_writes_nothing(tmp_path, folder, arguments, words):
    result = zerolab(*arguments, "--here")
    assert (result.exit_code, list(tmp_path.rglob("*.html"))) == (2, [])
    assert words in result.stderr
