"""Prepares data from a stand-in hub, and writes what happened to seen.json in the working folder.

A process of its own, since the hub's address is read at import.
"""

import json
import os
import sys
from pathlib import Path

import fake_hub
from data_files import as_lines, as_parquet, chat, contract_for, marked, write_tokenizer

CARD = b"""---
configs:
- {config_name: en, data_files: [{split: train, path: en.parquet}, {split: test, path: t.parquet}]}
- {config_name: fr, data_files: [{split: train, path: fr.parquet}]}
---
"""
work, hub = Path.cwd(), fake_hub.Hub()
seen = {"outside": []}


def only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host != "127.0.0.1":
            seen["outside"].append(host)
            raise OSError(f"{host} is not loopback")


def case(name, data, **run):
    from zerolab.training.data.preparation import prepare
    from zerolab.training.data.sampler import Sampler
    from zerolab.training.errors import RunError

    contract, asked = contract_for(work / name, data, **run), len(hub.requests)
    try:
        sampler = Sampler(prepare(contract, work / "model"), contract.run, 100)
        parts = {"trained": sampler.batch(1), "held_out": sampler.held_out}
        seen[name] = {
            key: sorted(marked(tokenizer, g.rows[0]) for g in rows) for key, rows in parts.items()
        }
    except RunError as error:
        seen[name] = {"error": str(error)}
    seen[name]["requests"] = len(hub.requests) - asked


def texts(*words):
    return as_parquet([{"text": word, "id": 1} for word in words])


sys.addaudithook(only_loopback)
with fake_hub.serving(hub) as address:
    os.environ |= {"HF_ENDPOINT": address, "HF_HOME": str(work / "home"), "HF_HUB_OFFLINE": "0"}
    tokenizer = write_tokenizer(work / "model")
    tables = {"en": texts("a", "", "b", "c"), "t": texts("t"), "fr": texts("é")}
    files = {"README.md": CARD, **{f"{name}.parquet": data for name, data in tables.items()}}
    hub.push("lab/words-1.5", files)
    first = hub.push("lab/chats", {"train.jsonl": as_lines([chat("Q", "old")]).encode()})
    hub.push("lab/odd", {"train.csv": b"body\nwords\n"})
    (work / "d.parquet").write_bytes(texts("a"))

    case("file", work / "d.parquet")
    case("whole", "lab/words-1.5", data_subset="en", eval_data="lab/words-1.5")
    case("subset", "lab/words-1.5", data_subset="fr")
    sliced = {"data_split": "train[:3]", "eval_data": "lab/words-1.5:train[3:]"}
    case("sliced", "lab/words-1.5", data_subset="en", **sliced)
    case("no-subset", "lab/words-1.5")
    case("wrong-subset", "lab/words-1.5", data_subset="de")
    case("wrong-split", "lab/words-1.5", data_subset="en", data_split="dev")
    case("wrong-name", "lab/nothing")
    case("wrong-revision", "lab/chats@v9")
    case("wrong-columns", "lab/odd")
    case("mapped", "lab/odd", columns={"text": "body"})
    listed = [{"path": "lab/words-1.5:test", "subset": "en"}, {"path": "lab/words-1.5"}]
    case("listed", [*listed, {"path": str(work / "d.parquet")}], data_subset="fr")
    case("first", "lab/chats")
    hub.push("lab/chats", {"train.jsonl": as_lines([chat("Q", "new")]).encode()})
    case("moved", "lab/chats")
case("resumed", "lab/chats", resumes=work / "first")
case("pinned", f"lab/chats@{first}")
case("unreachable", "lab/chats")
(work / "seen.json").write_text(json.dumps(seen))
