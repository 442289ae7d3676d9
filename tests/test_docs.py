"""The manual's generated tables are current, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from zerolab.lab.schema import Lab

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_reference_is_what_make_docs_writes():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    texts = [page.read_text() for page in generate["PAGES"]]
    for text in texts:
        assert generate["rewritten"](text) == text, "run `make docs`"
    tables = generate["TABLE"].findall("\n".join(texts))
    assert {kind for _, kind, _ in tables} == {"keys", "run keys", "commands"}
    shown = {key for *_, keys in tables for key in keys.split()}
    assert shown | {"runs"} == {field.alias or name for name, field in Lab.model_fields.items()}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_messages_name_pages_that_exist():
    sources = [*ROOT.glob("zerolab/**/*.py"), *ROOT.glob("components/**/*.[ps][yh]")]
    named = {name for file in sources for name in re.findall(r"docs/\S+\.md", file.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]
