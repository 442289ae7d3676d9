"""`zerolab web` in Chromium, as a member."""

import re
import shutil

import httpx
import pytest
from browser import browsing, serving
from loopback import serving as other_site
from members import plain_hand_made
from playwright.sync_api import expect
from reference import SETTINGS

LONG_MS = 400_000


@pytest.fixture(scope="module")
def url(lab, ben):
    shutil.copytree(lab.folder / "tiny", ben.folder / "tiny", dirs_exist_ok=True)
    shutil.copy(lab.folder / "rows.jsonl", ben.folder)
    with serving(ben, "web") as (report, _):
        yield report["url"]


def submit(member, name, **keys):
    run = {"model": "./tiny", "data": "rows.jsonl", **SETTINGS, "workers": 1, **keys}
    return member.report("submit", member.write(f"{name}.yaml", run), "--detach")["submission"]


def test_the_page_follows_a_run_compares_two_and_stops_one(ada, ben, url):
    ada.kube.call("POST", ada.plain_jobs, plain_hand_made("in-the-way", memory="18Gi"))
    short, long = submit(ben, "short"), submit(ben, "long", steps=10**6, learning_rate=0.002)
    with browsing() as page:
        page.goto(url)
        rows = {which: page.locator(f"#run-{which}") for which in (short, long)}
        expect(rows[short].locator(".status")).to_have_text("queued")
        expect(page.locator("#queue")).to_contain_text("other jobs hold the memory")
        for row in rows.values():
            row.get_by_role("checkbox").check()
        ada.kube.call("DELETE", f"{ada.plain_jobs}/in-the-way", propagationPolicy="Background")
        for word in "starting", "succeeded":
            expect(rows[short].locator(".status")).to_have_text(word, timeout=LONG_MS)
        expect(rows[long].locator(".status")).to_have_text("running", timeout=LONG_MS)

        page.get_by_role("button", name="Compare").click()
        expect(page.locator("h1")).to_have_text("2 runs compared")
        expect(page.locator(".compared")).to_contain_text("0.002")
        expect(page.locator("figure", has_text="Training loss").locator("polyline")).to_have_count(
            2
        )

        page.go_back()
        rows[long].get_by_role("link").click()
        steps = page.locator(".tiles dd").first
        expect(steps).not_to_have_text(steps.text_content())
        expect(page.locator("#log")).to_contain_text(re.compile(r"step \d+/1000000 loss"))
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("h1 .status")).to_have_text("stopped", timeout=LONG_MS)
    assert ben.report("checkpoints", long)["checkpoints"]


def test_the_page_has_nothing_private_of_anothers_and_answers_no_other_site(lab, ada, ben, url):
    [theirs, *_] = (
        s["submission"] for s in lab.report("status", "local")["submissions"] if s["user"] != "ben"
    )
    with httpx.Client(trust_env=False, timeout=60) as client:
        front = client.get(url).text
        assert theirs not in front and "Drift" not in front
        for method, path in ("GET", "/run"), ("POST", "/stop"):
            refused = client.request(method, url.replace("/?", f"{path}?id={theirs}&"))
            assert refused.status_code == 404 and "you have no submission" in refused.text
    link = f'<a href="{url}">there</a>'.encode()
    with (
        other_site(lambda _: (200, {"Content-Type": "text/html"}, link)) as site,
        browsing() as page,
    ):
        assert page.goto(url.partition("?")[0]).status == 403
        page.goto(site)
        assert (
            page.evaluate("url => fetch(url).then(() => 'read', () => 'refused')", url) == "refused"
        )
        page.get_by_role("link").click()
        expect(page.locator("body")).to_contain_text("answers no other site")
