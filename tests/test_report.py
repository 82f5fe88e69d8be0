import os
import shutil
from pathlib import Path

import pytest
from conftest import read_rows, sets, write_rows
from playwright.sync_api import sync_playwright
from servers import chat_judge, reasoning_teacher

SCRIPT = "<script>document.title = 'taken'</script><img src=x onerror=alert(1)>"
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def finished_run(autorule, tiny_config, serve):
    urls = sets(teacher__url=serve(reasoning_teacher).url, judge__url=serve(chat_judge).url)
    autorule(
        "run",
        "--config",
        tiny_config,
        "--out=run",
        *urls,
        *sets(extract__pairs=30, audit__probe_prompts=8),
    )
    replies = read_rows("run/eval/outputs.jsonl")
    write_rows("run/eval/outputs.jsonl", [replies[0] | {"response": SCRIPT}, *replies[1:]])
    autorule("report", "run")
    return Path("run/report.html").absolute()


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")
def test_the_report_works_in_a_browser(finished_run, monkeypatch):
    monkeypatch.delenv("TMPDIR")  # Chromium puts a socket there, and a test's path is too long.
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(finished_run.as_uri())

        def rules():
            return page.locator("table.rules button.reveal").all_inner_texts()

        page.get_by_role("button", name="Rule").click()
        descending = rules()
        page.get_by_role("button", name="Rule").click()
        assert rules() == descending[::-1] == sorted(descending)
        assert len(descending) == 2

        chain = (
            page.locator("table.rules tbody", has_text="The reply thanks").locator(".chain").first
        )
        assert not chain.is_visible()
        page.get_by_role("button", name="The reply thanks").click()
        assert chain.is_visible()
        assert "Noticed: thank" in chain.inner_text()

        assert page.locator(".reply").first.inner_text() == SCRIPT
        assert page.title() == "AutoRule: run"
        assert "echo" in page.locator("table.rules td.flag").first.inner_text()
        assert page.locator("svg polyline").count() == 6
        assert (requests, complaints) == ([finished_run.as_uri()], [])


def test_partial_runs_side_by_side_and_without_text(finished_run, autorule):
    shutil.copytree("run", "partial", ignore=shutil.ignore_patterns("eval", "audit"))
    Path("partial/grpo/stage.json").unlink()
    with Path("partial/grpo/metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "half a ro')
    autorule("report", "run", "partial", "--output=both.html", "--no-text")

    page, whole = Path("both.html").read_text(), finished_run.read_text()
    assert "GRPO has taken 2 steps" in page
    assert "Not finished: grpo" in page
    assert page.count("<polyline") == 2 * whole.count("<polyline")
    for private in ("Noticed:", "Settings", "onerror", " my "):
        assert private in whole
        assert private not in page


def test_a_folder_that_holds_no_run_is_refused(autorule):
    assert "holds no run" in autorule("report", ".", expect=2).err
