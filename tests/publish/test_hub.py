"""`export --push` with the real client, against a stand-in for the hub on loopback."""

import base64
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from labs import TINYLLAMA, example, plan_of
from recorded import step_line, write_lines

from zerolab.training.contract.records import Submission

ID = "20260102-030405-abcd"


class Hub(BaseHTTPRequestHandler):
    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        repository = self.server.repository
        if "/tree/" in self.path:
            self.answer(
                [{"type": "file", "path": f, "size": 1, "oid": "0"} for f in self.server.files]
            )
        else:
            self.answer({"id": "ada/tuned", **repository}, 200 if repository else 404)

    def do_POST(self):
        body, files = self.rfile.read(int(self.headers["Content-Length"])), self.server.files
        if self.path.endswith("/repos/create"):
            asked = json.loads(body)
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repository = self.server.repository or {"private": bool(is_private)}
            self.answer({"url": f"http://{self.headers['Host']}/ada/tuned"})
        elif "/preupload/" in self.path:
            way = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": f["path"], **way} for f in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()[1:]):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                else:
                    del files[line["value"]["path"]]
            url = f"http://{self.headers['Host']}/ada/tuned/commit/1"
            self.answer({"commitUrl": url, "commitOid": "1"})
        else:
            self.answer({})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repository, server.files = {}, {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def push(tmp_path, hub):
    keys = {"data": ["/shared/secret-project/a|b.jsonl", "acme/notes"], "eval_fraction": 0.1}
    contract = plan_of(tmp_path, example(lora=True, **keys)).runs["optimization-run"].contract
    folder = tmp_path / "runs/a" / ID
    submission = Submission(id=ID, folder=str(folder), data_path="", model_path=None)
    contract.with_run(pods=None, submission=submission).write(folder / "contract")
    write_lines(folder / "metrics.jsonl", map(step_line, range(1, 11)))
    write_lines(folder / "evaluation.jsonl", [{"step": s, "loss": 3 - s / 8} for s in (0, 4, 10)])
    (folder / "result.json").write_text('{"status": "succeeded", "exported_step": 4}')
    (folder / "model").mkdir()
    (folder / "model/model.safetensors").write_bytes(b"weights")

    def push(*options):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_TOKEN": "hf_made_up"}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_XET": "1"}
        command = ["zerolab", "export", "a", "--here", "--json", "--push", "ada/tuned", *options]
        ended = subprocess.run(
            command, cwd=tmp_path, env=os.environ | env, stdout=subprocess.PIPE, check=False
        )
        return json.loads(ended.stdout)

    return push


def test_it_is_private_and_its_card_is_of_the_exported_step(hub, push):
    hub.files |= {"model-00001-of-00002.safetensors": b"old", "notes.md": b"mine"}
    assert push()["url"].endswith("/ada/tuned") and hub.repository == {"private": True}
    assert hub.files.keys() == {"model.safetensors", "README.md", "notes.md"}
    _, head, card = hub.files["README.md"].decode().split("---\n", 2)
    metadata = yaml.safe_load(head)
    assert (metadata["base_model"], metadata["datasets"]) == (TINYLLAMA, ["acme/notes"])
    assert "| Held-out loss at this step | 2.5000 |" in card and "| Steps | 4 of " in card
    assert r"a\|b.jsonl" in card and "secret-project" not in card


def test_a_repository_that_is_public_gets_nothing_unless_that_is_said(hub, push):
    hub.repository = {"private": False}
    assert push()["problems"][0]["message"] == "ada/tuned exists, and is public"
    assert not hub.files
    assert push("--public")["ok"] and hub.files["model.safetensors"] == b"weights"
