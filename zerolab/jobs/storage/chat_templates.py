"""Reads the chat template that a run names, so that its submission keeps the text."""

import json
import posixpath
from collections.abc import Callable
from typing import Any

import jinja2

from zerolab.errors import ZerolabError
from zerolab.jobs.storage.files import Files, LocalFiles
from zerolab.lab.stack import Stack
from zerolab.models.lock import is_shared
from zerolab.plan.run.data import is_template_file
from zerolab.training.contract.data_settings import CHATML
from zerolab.training.contract.jobs import Inputs
from zerolab.training.contract.records import ChatTemplate
from zerolab.training.errors import RunError
from zerolab.training.model import download

MAX_TEMPLATE_BYTES = 2**17

_Read = Callable[[str], bytes]
"""The content of a model's file, or nothing if it has none of that name."""


def read_template(lab_files: Files | None, stack: Stack, run: Inputs) -> ChatTemplate | None:
    """`lab_files` is None on this computer."""
    written = run.chat_template
    if written is None or written == CHATML:
        return None
    place = f"{stack.run_path(run.name).key('chat_template')}: {written}"
    files, path = LocalFiles(), str(stack.local_path(written))
    storage = lab_files if lab_files and is_shared(written) else files
    entry = storage.stat(path)
    try:
        if entry and entry.folder:
            template = _of_model(lambda name: storage.tail(posixpath.join(path, name)))
        elif entry and entry.size > MAX_TEMPLATE_BYTES:
            raise ValueError(f"has {entry.size:,} bytes, and the most is {MAX_TEMPLATE_BYTES:,}")
        elif entry:
            template = ChatTemplate(
                text=storage.tail(path).decode("utf-8-sig").replace("\r\n", "\n")
            )
        elif is_template_file(written) or written.startswith((".", "/", "~")):
            raise ValueError("does not exist")
        else:
            folder = download.download_small_files(written)
            template = _of_model(lambda name: files.tail(str(folder / name)))
        _check(template.text)
    except (ValueError, RunError) as error:
        fix = f"name a .jinja file in UTF-8, a model that has a chat template, or {CHATML}"
        raise ZerolabError(f"{place}: {error}", fix) from None
    return template


def _check(text: str) -> None:
    if len(text.encode()) > MAX_TEMPLATE_BYTES:
        raise ValueError(f"its template has over {MAX_TEMPLATE_BYTES:,} bytes")
    if "messages" not in text:
        raise ValueError("has no chat template")
    try:
        list(jinja2.Environment().lex(text))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} is not Jinja ({error.message})") from None


def _of_model(read: _Read) -> ChatTemplate:
    def content(name: str) -> Any:
        return json.loads(read(name) or "{}")

    config = content("tokenizer_config.json")
    text = read("chat_template.jinja").decode() or config.get("chat_template")
    text = text or content("chat_template.json").get("chat_template") or ""
    if isinstance(text, list):
        text = next((each["template"] for each in text if each["name"] == "default"), "")
    added = config.get("added_tokens_decoder", {}).values()
    tokens = (
        token["content"] for token in added or content("tokenizer.json").get("added_tokens", ())
    )
    return ChatTemplate(text=text, tokens=tuple(t for t in tokens if t.strip() and t in text))
