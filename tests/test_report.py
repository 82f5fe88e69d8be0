import copy
import json
import os
import re
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import RULES_ALONE, read_rows, sets, user, write_rows
from huggingface_hub import ModelCard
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


@pytest.fixture
def browser():
    if not CHROMIUM and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    # Chromium puts a socket in TMPDIR, and a test's path is too long.
    variables = {name: value for name, value in os.environ.items() if name != "TMPDIR"}
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, env=variables)


@contextmanager
def opened(browser, report, width=1280):
    page = browser.new_page(viewport={"width": width, "height": 800})
    requests, complaints = set(), []
    page.on("request", lambda request: requests.add(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(report.absolute().as_uri())
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.title() == "AutoRule: run"
    assert (requests, complaints) == ({report.absolute().as_uri()}, [])


def test_the_report_works_in_a_browser(finished_run, browser):
    with opened(browser, finished_run) as page:
        assert "The trained policy is not shown to be better" in page.inner_text(".outcome")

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
        assert "echo" in page.locator("table.rules td.flag").first.inner_text()
        assert page.locator("svg polyline").count() == 6


def test_from_5000_pairs_to_marks_to_a_check_of_the_judge(
    autorule, serve_vllm, rules_file, browser
):
    words = ["alpha", "beta", "alpha beta", "plain", "</script>" + SCRIPT + "w" * 300]
    pairs = [
        {
            "prompt": f"Question {n}.",
            "chosen": f"{words[n % 5]} one",
            "rejected": f"{words[n % 3]} two",
        }
        for n in range(40)
    ]
    write_rows("data/test.jsonl", pairs)
    write_rows(
        "data/train.jsonl", [pair | {"prompt": f"Train {n}"} for n, pair in enumerate(pairs)]
    )
    flags = ["--dataset=data", "--rules", rules_file, "--judge-url", serve_vllm().url, "--out=run"]
    autorule("audit", *flags, *sets(audit={"probe_prompts": 0, "split": "test"}))
    judged = sorted(
        read_rows("run/audit/verdicts.jsonl"),
        key=lambda row: int(row["prompt"][0]["content"][9:-1]),
    )
    rows = [
        copy.deepcopy(judged[n % 40]) | {"prompt": [user(f"Question {n}.")]} for n in range(5000)
    ]
    alpha = next(iter(rows[0]["chosen"]["verdicts"]))
    rows[4000]["chosen"]["probabilities"][alpha] = 0.51
    write_rows("run/audit/verdicts.jsonl", rows)
    autorule("report", "run")

    for width in (375, 1280):
        with opened(browser, Path("run/report.html"), width) as page:
            assert page.inner_text("#found").startswith("5,000 of 5,000")
            page.select_option("#rule", label="The reply says alpha.")
            page.select_option("#verdict", "True only of rejected")
            wanted = sum(
                r["rejected"]["verdicts"][alpha] > r["chosen"]["verdicts"][alpha] for r in rows
            )
            assert page.inner_text("#found").startswith(f"{wanted:,} of")
            page.select_option("#verdict", "Any")
            page.fill("#search", "question 4964.")
            assert page.locator(".reply").all_inner_texts() == [words[4] + " one", "beta two"]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.fill("#search", "")

            page.click("#mark-tab")
            assert "Question 4000." in page.inner_text("#case")
            for key in "w" + "r" * 11 + "su" + "wu":
                page.keyboard.press(key)
            page.reload()
            page.click("#mark-tab")
            assert page.inner_text("#marked").startswith("12 marked")
            assert "Question 4000." not in page.inner_text("#case")
            with page.expect_download() as download:
                page.click("#download")
            download.value.save_as("labels.jsonl")
            command = shlex.split(page.inner_text("#command"))

    assert {
        "prompt": [user("Question 4000.")],
        "response": "alpha one",
        "labels": {alpha: 0},
        "picked": "least certain",
    } in read_rows("labels.jsonl")
    checked = json.loads(autorule(*command[1:], "--json").out)["rules"][alpha]
    assert (checked["n"], len(checked["disagreements"])) == (12, 1)


@pytest.fixture
def audited(autorule, serve_vllm, rules_file):
    """Beta decides most pairs, and alpha is against the label in six."""
    pairs = [
        {
            "prompt": f"Question {n}: it\u2019s late.",
            "chosen": "beta one" if n % 5 else "plain one",
            "rejected": "plain two" if n % 5 else "alpha two",
        }
        for n in range(30)
    ]
    flags = ["--dataset", write_rows("pairs.jsonl", pairs), "--rules", rules_file, "--out=run"]
    autorule("audit", *flags, "--judge-url", serve_vllm().url, *sets(audit__probe_prompts=0))
    return autorule("report", "run").err


@pytest.mark.parametrize("width", [390, 1280])
def test_the_rule_that_matters_most_is_first_and_leads_to_its_misses(audited, browser, width):
    with opened(browser, Path("run/report.html"), width) as page:
        first_screen = page.inner_text(".verdict")
        assert "The reply says beta. Alone, it picks 90%" in first_screen
        assert "The longer reply wins" in first_screen
        assert f"Next: {page.inner_text('.verdict code')}" in audited
        assert "beta" in page.locator("table.rules tbody").first.inner_text()
        edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
        assert max(page.locator("td, th").evaluate_all(edges)) <= width

        page.locator("table.rules tbody", has_text="alpha").locator(".against").click()
        assert page.inner_text("#found").startswith("6 of 30")
        assert page.locator(".reply").nth(1).bounding_box()["width"] > 250
        page.fill("#search", "IT'S")
        assert page.locator("mark").all_inner_texts() == ["it\u2019s"] * 6

        page.goto("about:blank")
        page.go_back()
        page.wait_for_timeout(100)
        is_filtered = page.input_value("#verdict") != "Any"
        assert page.inner_text("#found").startswith("6 of" if is_filtered else "30 of")
        assert bool(page.locator("mark").count()) == bool(page.input_value("#search"))


@pytest.mark.parametrize("width", [390, 1280])
def test_marks_are_neither_lost_nor_stuck(audited, browser, autorule, width):
    context = browser.new_context(viewport={"width": width, "height": 700})
    page, other = context.new_page(), context.new_page()
    for each in (page, other):
        each.goto(Path("run/report.html").absolute().as_uri())
        each.click("#mark-tab")
    page.click("#wrong")
    other.click("#skip")
    other.click("#undo")
    page.reload()
    page.click("#mark-tab")
    assert page.inner_text("#marked").startswith("1 marked")

    page.focus("#rule")
    page.keyboard.press("r")
    page.click("h1")
    page.keyboard.press("r")
    assert page.inner_text("#marked").startswith("1 marked")

    page.select_option("#order", "marked")
    assert "You marked this wrong" in page.inner_text("#case")
    page.click("#right")
    page.select_option("#order", "hardest")
    page.select_option("#order", "marked")
    assert "You marked this right" in page.inner_text("#case")
    page.click("#undo")
    assert "You marked this wrong" in page.inner_text("#case")

    page.select_option("#order", "hardest")
    for _ in range(60):
        page.click("#wrong")
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as("labels.jsonl")
    command = [*shlex.split(page.inner_text("#command"))[1:], "--json"]

    def advice():
        return {each["verdict"] for each in json.loads(autorule(*command).out)["rules"].values()}

    assert advice() == {"label more"}
    write_rows("labels.jsonl", [row | {"picked": "at random"} for row in read_rows("labels.jsonl")])
    assert "change the judge" in advice()


def test_the_report_warns_of_a_reward_model_that_read_little(train, autorule):
    train("--stage=rm", *sets(sft__enabled=False, reward_model__max_tokens=40))
    autorule("report", "run")
    first_screen = Path("run/report.html").read_text().partition("</section>")[0]
    assert re.search(r"The reward model read only part of \d+ of 304 pairs", first_screen)
    assert "The reward model picks" in first_screen


def test_the_model_has_a_card_that_keeps_the_users_edits(train, autorule, tmp_path):
    train(*RULES_ALONE)
    assert "has not been evaluated" in Path("run/grpo/model/README.md").read_text()
    autorule("eval", "--out=run")
    file = Path("run/grpo/model/README.md")
    card = ModelCard.load(file)
    assert card.data.library_name == "transformers"
    for part in (
        "The reply says alpha",
        "prompts of helpdesk",
        "10 x the rule score -7.5",
        "it wins",
    ):
        assert part in card.text
    assert str(tmp_path.parent) not in card.text

    file.write_text(edited := file.read_text().replace("trained on rules", "my own"))
    shutil.rmtree("run/eval")
    autorule("eval", "--out=run")
    assert file.read_text() == edited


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
