"""The page's server, over runs in a folder. tests/cluster/test_page.py has a lab and a browser."""

import contextlib
import re
import socket
import threading
import time

import httpx
import pytest
from labs import example, plan_of
from recorded import step_line, write_lines, write_result

from zerolab.jobs.backends.cluster.queue import Entry, Load
from zerolab.jobs.backends.local.backend import LocalBackend
from zerolab.jobs.overview import Overview
from zerolab.jobs.submissions import timestamp
from zerolab.web import pages
from zerolab.web.pages import Pages
from zerolab.web.server import Server

NASTY = '</pre><script>alert(1)</script><img src=x onerror="alert(1)">'
IDS = [f"20270101-0000{second:02}-abcd" for second in range(30)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    work = tmp_path_factory.mktemp("web")
    [planned] = plan_of(work, example()).runs.values()
    for which in IDS:
        planned.contract.write((folder := work / "runs/chat" / which) / "contract")
        write_lines(folder / "metrics.jsonl", [*map(step_line, range(1, 4)), {"step": NASTY}])
        write_result(folder, "failed", NASTY)
        (folder / "train.log").write_bytes(NASTY.encode() + b"\xff")
    server = Server(socket.create_server(("127.0.0.1", 0)))
    backend = contextlib.nullcontext(LocalBackend(work / "runs"))
    server.answer = Pages(NASTY, server.token, lambda: backend, None).answer
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    address = server.url.partition("/?")[0]
    with (
        server,
        httpx.Client(base_url=address, params={"token": server.token}, trust_env=False) as made,
    ):
        yield made
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "query"),
    [
        ("/", {}),
        ("/", {"find": NASTY, "page": NASTY}),
        ("/run", {"id": IDS[0]}),
        ("/run", {"id": NASTY}),
        ("/compare", {"id": IDS[:2]}),
    ],
)
def test_users_text_stays_text(client, path, query):
    page = client.get(path, params=query).text
    assert "&lt;script&gt;alert(1)" in page
    assert page.count("<script") == 1 and "<img" not in page


def test_runs_come_newest_first_in_pages_and_can_be_searched(client):
    def listed(**query):
        page = client.get("/", params=query).text
        return sorted((which for which in IDS if which in page), key=page.index)

    assert listed() + listed(page=2) == IDS[::-1]
    assert listed(find="CHAT 000007") == [IDS[7]]


@pytest.mark.parametrize("request_line", [("GET", "/"), ("POST", "/stop"), ("GET", "/nothing")])
@pytest.mark.parametrize(
    "change",
    [
        {"params": {"token": ""}},
        {"params": {"token": "é"}},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Sec-Fetch-Site": "same-site"}},
        {"headers": {"Host": "lab.example"}},
    ],
    ids=str,
)
def test_a_request_without_the_token_or_from_another_origin_is_refused(
    client, request_line, change
):
    answer = client.request(*request_line, **change)
    assert answer.status_code == 403 and client.params["token"] not in answer.text


def test_a_link_stops_nothing_and_a_path_is_no_run(client):
    assert client.get("/stop", params={"id": IDS[0]}).status_code == 404
    assert client.get("/run", params={"id": f"../chat/{IDS[0]}"}).status_code == 404
    assert "from 2 to 8 runs, and got 1" in client.get("/compare", params={"id": IDS[0]}).text


def test_cards_have_their_holders_and_one_that_is_held_but_unused_stands_out(client, monkeypatch):
    def card(index, user, busy):
        return {
            "index": index,
            "model": "NVIDIA A40",
            "user": user,
            "job": user and "chat",
            "busy_percent": busy,
        }

    cards = [card(0, "ada", 97), card(1, "ben", 0), card(2, "cyd", None), card(3, None, 0)]
    node = {"name": "gpu-1", "ready": True, "cards": cards}
    start = timestamp(time.time() + 3 * 3600)
    waiting = Entry(
        "big", "ada", None, None, "queued", "normal", 4, "", 1, "other jobs hold the GPUs", start
    )
    quota = {"used": {"requests.nvidia.com/gpu": "3"}, "hard": {"requests.nvidia.com/gpu": "4"}}
    lab = Overview([], Load([waiting], quota, [node]), {}, None)
    monkeypatch.setattr(pages, "read_overview", lambda *_: lab)
    page = client.get("/").text
    text = " ".join(re.sub("<[^>]*>", " ", page).split())
    assert "0 ada chat 97% 1 ben chat idle 2 cyd chat - 3 free 0%" in text
    assert "GPUs in use 3 of 4" in text and "1 big queued ada 4 normal in 3.0 h" in text
