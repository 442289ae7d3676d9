"""What the keeper writes, as `zerolab usage`, `status` and the notifier read it."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from receiver import receiving
from recorded import shared_at, write_result

from zerolab.components.addons.keeper import cards
from zerolab.components.addons.keeper.api import GPU
from zerolab.components.addons.keeper.ledger import HALF_LIFE_S, Ledger, note_storage
from zerolab.components.addons.keeper.news import News
from zerolab.components.tenancy import notifier
from zerolab.components.tenancy.notifier import tell
from zerolab.errors import UsageError
from zerolab.jobs.usage import moment, periods, read_accounts, with_storage_now
from zerolab.plan.spaces import RECORDS

HOUR = 3600
NEW_YEAR = 1_798_761_600


def pod(name, start, end=None, gpus=2, job=None):
    metadata = {"uid": name, "name": name, "namespace": "space"}
    held = {"gpus": gpus, "cpu": 4, "node": "gpu-1", "job": job or name}
    return {"metadata": metadata, **held, "start": start, "end": end}


def used(shared, since=0, until=2**32):
    with shared_at(shared) as files:
        return read_accounts(files, since).between(since, until)


def test_hours_are_counted_once_across_restarts_and_split_at_a_periods_edge(tmp_path):
    done = ("ada", pod("a", NEW_YEAR - HOUR, NEW_YEAR + HOUR, job="one"))
    running = ("ada", pod("b", NEW_YEAR, job="one")), ("ben", pod("c", NEW_YEAR, gpus=1))
    for hours in 1, 2:  # a new keeper each time
        Ledger(tmp_path / RECORDS, NEW_YEAR).note([done, *running], NEW_YEAR + hours * HOUR - 1)
    (ledger := Ledger(tmp_path / RECORDS, NEW_YEAR)).note([done, *running], NEW_YEAR + 2 * HOUR)
    assert ledger.shares("gpus") == pytest.approx({"ada": 0.8, "ben": 0.2}, abs=0.01)
    before = used(tmp_path)
    Ledger(tmp_path / RECORDS, NEW_YEAR).note([], NEW_YEAR + 99 * HOUR)  # of a rebuilt cluster
    assert used(tmp_path) == before
    assert (before["ada"].gpu_hours, before["ada"].jobs, before["ben"].gpu_hours) == (8, 1, 2)
    assert used(tmp_path, NEW_YEAR)["ada"].gpu_hours == 6
    assert {user: u.gpu_hours for user, u in used(tmp_path, 0, NEW_YEAR).items()} == {"ada": 2}


def test_old_use_counts_less_and_a_cut_line_costs_no_other(tmp_path):
    ledger, earlier = Ledger(tmp_path / RECORDS, NEW_YEAR), NEW_YEAR + HOUR
    ledger.note([("ada", pod("a", earlier, earlier + HOUR))], earlier + HOUR)
    with (tmp_path / RECORDS / "usage/2027-01.jsonl").open("a") as file:
        file.write('{"pod": "cu')
    later = earlier + HALF_LIFE_S
    ledger.note([("ben", pod("b", later, later + HOUR))], later + HOUR)
    assert ledger.shares("gpus") == pytest.approx({"ada": 1 / 3, "ben": 2 / 3})
    assert [each.gpu_hours for each in used(tmp_path).values()] == [2, 2]


def test_storage_is_that_of_the_periods_end(tmp_path):
    for folder in "members/ada/data", "common/ada":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "file").write_bytes(bytes(100))
    note_storage(tmp_path / RECORDS, tmp_path, "admin", NEW_YEAR)
    (tmp_path / "members/ada/data/more").write_bytes(bytes(50))
    with shared_at(tmp_path) as files:
        accounts = with_storage_now(read_accounts(files), files, NEW_YEAR + 2)
    sizes = [accounts.between(0, NEW_YEAR + n)["ada"].storage_bytes for n in (1, 2)]
    assert sizes == [200, 250]


def test_periods_and_dates_are_in_the_local_zone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        assert (
            moment("--since", "2027-01", 0)
            == moment("--since", " 2027-01-01", 0)
            == NEW_YEAR - HOUR
        )
        months = periods(NEW_YEAR - 2 * HOUR, NEW_YEAR + 40 * 24 * HOUR, "month")
        weeks = periods(NEW_YEAR, NEW_YEAR + 1, "week")
    time.tzset()
    assert [day for day, *_ in months + weeks] == [
        "2026-12-01",
        "2027-01-01",
        "2027-02-01",
        "2026-12-28",
    ]
    assert moment("--since", "2 days", NEW_YEAR) == NEW_YEAR - 48 * HOUR
    for written in "01/02/2027", "30", "":
        with pytest.raises(UsageError, match="--since"):
            moment("--since", written, NEW_YEAR)


def test_a_card_has_its_holder_and_its_load_and_without_the_exporter_only_a_holder():
    def sample(metric, index, value, holder=""):
        labels = f'gpu="{index}",UUID="GPU-{index}",modelName="NVIDIA A40",Hostname="x"'
        holder = holder and f',container="ray",namespace="space",pod="{holder}"'
        return f"# TYPE {metric} gauge\n{metric}{{{labels}{holder}}} {value}\n"

    node = {"metadata": {"name": "gpu-1"}, "status": {"capacity": {GPU: "2"}}}
    pods = [("ada", pod("a", 0, gpus=1)), ("ben", pod("b", 0, 1))]
    text = sample("DCGM_FI_DEV_GPU_UTIL", 0, 0) + sample("DCGM_FI_DEV_GPU_UTIL", 1, 97, "a")
    text += sample("DCGM_FI_DEV_FB_USED", 1, 2048, "a")

    def shown(metrics):
        [described] = cards.describe([node], pods, metrics)
        return [(c["user"], c["busy_percent"], c["memory_used_bytes"]) for c in described["cards"]]

    assert shown({"gpu-1": text}) == [(None, 0, None), ("ada", 97, 2**31)]
    assert shown({}) == [("ada", None, None), (None, None, None)]


def test_each_address_is_told_each_event_once_also_after_a_failure(tmp_path):
    now, got, statuses = time.time() - 60, [], [500]
    for event in None, "started", "started", "preempted", "started", "gone":
        job = {"user": "ada", "run": "chat", "submission": "1", "event": event}
        News(tmp_path).note({} if event == "gone" else {"uid": job}, now)
    (folder := tmp_path / "runs/chat/1").mkdir(parents=True)
    write_result(folder, "failed", "the loss became nan")

    def note(path, body):
        if path == "/shaky" and statuses:
            return statuses.pop()
        return got.append((path, body["title"], body["message"]))

    with receiving(note) as host:
        urls = [f"json://{host}/{name}" for name in ("steady", "shaky")]
        (settings := tmp_path / "notify.json").write_text(
            json.dumps({"urls": urls, "on": ["start", "fail"], "since": now - 1})
        )
        told = [tell(tmp_path / "news/ada.jsonl", settings, tmp_path / "runs") for _ in range(3)]
    assert told == [False, True, True]
    titles = [
        f"zerolab: chat {e}" for e in ("has started", "was preempted", "has started", "failed")
    ]
    for path in "/steady", "/shaky":
        assert [title for where, title, _ in got if where == path] == titles
    assert "the loss became nan" in got[-1][2]


def test_a_test_message_that_is_refused_gives_the_cause_in_its_last_line():
    with receiving(lambda path, _: 403 if "SECRET" in path else 200) as host:
        urls = json.dumps([f"json://{host}/open", f"json://{host}/SECRET"])
        command = [sys.executable, "-c", Path(notifier.__file__).read_text(), "test"]
        ran = subprocess.run(command, input=urls, capture_output=True, text=True, check=False)
    last = ran.stderr.splitlines()[-1]
    assert ran.returncode and "to address 2: " in last and "403" in last and "SECRET" not in last
