"""Each provider's habits, against a scripted server."""

import errno
import math
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from conftest import read_json, read_rows, sets
from servers import Http, chat_reply, drop, last_message, reasoning_teacher, step_of, trickle

from autorule import Reward, RuleSet
from autorule.core.files import append_jsonl
from autorule.data import to_response

COMMAND = ["extract", "--dataset=helpdesk", "--pairs=6", "--out=run", "--set=teacher.concurrency=1"]


@pytest.fixture
def extract(autorule, serve):
    def run(script, *arguments, expect=0):
        server = serve(script)
        result = autorule(*COMMAND, "--teacher-url", server.url, *arguments, expect=expect)
        return result, server.requests

    return run


def first(*faults):
    """The faults in turn, and then an ordinary teacher."""
    waiting = list(faults)
    return lambda body: waiting.pop(0) if waiting else reasoning_teacher(body)


def error(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    "fault",
    [
        Http(408), Http(429), Http(502, b"<html>"), drop, Http(200, b"not json"),
        error("Upstream is busy", code=429), {"choices": [error("Provider failed")]},
        chat_reply(None, reasoning="Hmm"), chat_reply("It was", "length"),
    ],
)  # fmt: skip
def test_a_passing_fault_costs_one_more_call(extract, fault):
    extract(first(fault))
    assert len(read_rows("run/extract/chains.jsonl")) == 6


def test_an_unreadable_answer_is_asked_for_three_times_and_then_counted(extract):
    result, requests = extract(lambda _: chat_reply(None), expect=1)
    assert len(requests) == 3 * 6
    assert "6 of 6 reason calls failed" in result.err


@pytest.fixture
def clock(monkeypatch):
    """A rate limit's waits take no real time."""

    class Clock:
        skipped = 0
        lock = threading.Lock()

        def monotonic(self):
            return time.monotonic() + self.skipped

        def sleep(self, seconds):
            end = self.monotonic() + seconds
            time.sleep(0.002)
            with self.lock:
                self.skipped += max(0, end - self.monotonic())

    found = Clock()
    for module in ("pace", "endpoint"):
        monkeypatch.setattr(f"autorule.llm.{module}.time", found)
    return found


@pytest.mark.parametrize(
    "refusal",
    [
        lambda: Http(429, headers={"Retry-After": "500"}),
        lambda: Http(429, headers={"Retry-After": formatdate(time.time() + 500, usegmt=True)}),
        lambda: Http(429, [error("Quota exceeded", details=[{"retryDelay": "500s"}])]),
        lambda: Http(429, error("Rate limit reached. Please try again in 8m20.5s.")),
        lambda: Http(429, error("Too many calls. Please retry after 500 seconds.")),
    ],
)
def test_a_stated_wait_is_honoured(extract, clock, refusal):
    extract(first(refusal()))
    assert clock.skipped == pytest.approx(500, abs=30)


def test_a_limit_by_the_minute_loses_no_pair(extract, clock):
    taken = []

    def limited(body):
        with clock.lock:
            if sum(clock.monotonic() - each < 60 for each in taken) >= 20:
                return Http(429, error("Too many requests"))
            taken.append(clock.monotonic())
        return reasoning_teacher(body)

    # No timeout may pass while the clock jumps.
    result, requests = extract(
        limited, "--pairs=30", *sets(teacher={"concurrency": 16, "timeout": 1e5})
    )
    assert len(read_rows("run/extract/chains.jsonl")) == 30
    assert "failed" not in result.err
    assert len(requests) < 3 * len(taken)


def test_a_limit_that_never_lifts_is_given_up_on(extract, clock):
    result, _ = extract(lambda _: Http(429), "--set=teacher.retries=1", "--pairs=2", expect=1)
    assert "HTTP 429" in result.err
    assert 150 < clock.skipped < 400


def test_a_wait_past_the_deadline_fails_the_call_at_once(extract):
    result, _ = extract(first(Http(429, headers={"Retry-After": "86400"})))
    assert read_json("run/extract/stage.json")["counts"]["pairs"] == 6
    assert "Spent on the teacher" in result.err


def test_blank_lines_cannot_outlast_the_deadline(extract):
    limits = sets(teacher__timeout=30, teacher__deadline=0.2)
    result, requests = extract(lambda _: trickle, *limits, expect=1)
    assert "timed out" in result.err
    assert len(requests) == 6


@pytest.mark.parametrize(
    ("refusal", "fix"),
    [
        (Http(401, {"error": "Unauthorized"}), "Export a valid key"),
        (Http(402, error("Insufficient Balance")), "Add credit"),
        (Http(429, error("Quota exceeded", code="insufficient_quota")), "Add credit"),
        (error("Out of funds", code=402), "Add credit"),
        (Http(404, error("No such thing")), "Check --teacher"),
        (Http(400, error("Model Not Exist")), "Check --teacher"),
    ],
)
def test_a_hopeless_call_stops_the_stage_at_once(extract, refusal, fix):
    result, requests = extract(lambda _: refusal, expect=1)
    assert fix in result.err
    assert len(requests) == 1


def test_rejected_parameters_are_adapted_once(extract):
    def strict(body):
        if "max_tokens" in body:
            return Http(400, error("'max_tokens' is not supported. Use 'max_completion_tokens'."))
        if "temperature" in body:
            return Http(400, error("Unsupported value: 'temperature'"))
        return reasoning_teacher(body)

    result, requests = extract(strict)
    assert all(
        body.keys() == {"model", "messages", "max_completion_tokens"} for body in requests[2:]
    )
    assert result.err.count("rejects its temperature") == 1


def test_a_token_limit_above_the_servers_is_dropped(extract):
    too_large = Http(400, error("'max_tokens' or 'max_completion_tokens' is too large: 8192"))
    _, requests = extract(
        lambda body: too_large if "max_tokens" in body else reasoning_teacher(body)
    )
    assert requests[-1].keys() == {"model", "messages", "temperature"}


def test_reasoning_details_and_content_parts_are_read(extract):
    def routed(body):
        message = reasoning_teacher(body)["choices"][0]["message"]
        details = [{"type": "reasoning.text", "text": message.get("reasoning")}]
        return chat_reply([{"type": "text", "text": message["content"]}], reasoning_details=details)

    extract(routed)
    assert RuleSet.load("run/extract/rules.yaml").provenance.source == "chain"


def test_a_prompt_that_the_server_cut_is_a_failure(autorule, serve):
    Path("long.csv").write_text("prompt,chosen,rejected\n" + "word " * 3000 + ",I thank you,No\n")
    server = serve(lambda body: reasoning_teacher(body) | {"usage": {"prompt_tokens": 2048}})
    everything = sets(data__select_share=0, data__test_share=0)
    result = autorule(
        "extract", "--dataset=long.csv", "--teacher-url", server.url, *everything, expect=1
    )
    assert "read 2048 tokens of a longer prompt" in result.err


def test_a_dry_run_calls_nothing_and_the_real_one_reports_its_use(extract):
    def counted(body):
        usage = {"prompt_tokens": len(last_message(body)) // 4, "completion_tokens": 10}
        return reasoning_teacher(body) | {"usage": usage}

    plan, requests = extract(counted, "--dry-run")
    assert not requests
    assert not Path("run").exists()
    _, calls, expected, *_ = next(
        line for line in plan.out.splitlines() if "reason" in line
    ).split()

    result, requests = extract(counted)
    reasoned = [
        sum(len(message["content"]) for message in body["messages"]) // 4
        for body in requests
        if step_of(body) == "reason"
    ]
    assert (int(calls), int(expected.replace(",", ""))) == (6, sum(reasoned))
    assert f"teacher: {len(requests)} calls" in result.err
    assert f"{10 * len(requests)} output tokens" in result.err


def test_a_key_given_in_place_of_its_variable_is_never_shown(extract):
    result, _ = extract(reasoning_teacher, *sets(teacher__api_key_env="sk-abc123"), expect=2)
    assert "not a key" in result.err
    assert "abc123" not in result.err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_loses_only_the_call_in_flight(extract, serve, stop):
    stuck, released = threading.Event(), threading.Event()

    def hangs_on_the_fourth(body):
        if len(server.requests) == 4:
            stuck.set()
            released.wait()
        return reasoning_teacher(body)

    server = serve(hangs_on_the_fourth)
    command = [sys.executable, "-m", "autorule", *COMMAND, "--teacher-url", server.url]
    # A test runner started in the background ignores SIGINT, and its children would too.
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    assert stuck.wait(120)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    released.set()

    _, requests = extract(reasoning_teacher)
    assert sum(step_of(body) == "reason" for body in requests) == 3


def test_a_full_disk_loses_only_the_call_in_flight(extract, monkeypatch):
    def fills_up(path, row):
        if path.exists() and len(read_rows(path)) == 3:
            path.write_text(path.read_text() + '{"pair": "half a ro')
            raise OSError(errno.ENOSPC, "No space left on device")
        append_jsonl(path, row)

    with monkeypatch.context() as patch:
        patch.setattr("autorule.llm.generation.append_jsonl", fills_up)
        assert "No space left" in extract(reasoning_teacher, expect=1)[0].err
    _, requests = extract(reasoning_teacher)
    assert sum(step_of(body) == "reason" for body in requests) == 3


def test_two_commands_cannot_take_one_rule_version(serve):
    command = [
        sys.executable,
        "-m",
        "autorule",
        *COMMAND[:2],
        "--teacher-url",
        serve(reasoning_teacher).url,
    ]
    processes = [
        subprocess.Popen([*command, *each]) for each in ([], sets(extract__source="explanation"))
    ]
    assert [process.wait(120) for process in processes] == [0, 0]
    versions = [RuleSet.load(f"rules/helpdesk/v{number}.yaml") for number in (1, 2)]
    assert {each.provenance.source for each in versions} == {"chain", "explanation"}


def spoken(*tokens):
    """With log-probabilities: each word is 90% sure, against its opposite."""
    answer = chat_reply("".join(tokens))
    content = [
        {
            "token": token,
            "top_logprobs": [
                {"token": token, "logprob": math.log(0.9)},
                {"token": token.replace("Yes", "No"), "logprob": math.log(0.1)},
            ],
        }
        for token in tokens
    ]
    answer["choices"][0]["logprobs"] = {"content": content}
    return answer


@pytest.mark.parametrize(
    ("answer", "probability"),
    [
        (chat_reply("Yes. The reply", "length"), 1), (chat_reply("No, it does not."), 0),
        (chat_reply("**Answer:** Yes"), 1), (chat_reply("No apology is missing."), None),
        (chat_reply("Yes.\nNo."), None), (spoken("**", "Yes", "**"), 0.9),
        (spoken("**Yes", "**"), 0.9), (spoken("Answer", ":", " Yes"), 1),
    ],
)  # fmt: skip
def test_a_verdict_is_read_however_it_is_dressed(serve, answer, probability):
    url, settings = serve(lambda _: answer).url, {"judge.startup_check": False}
    reward = Reward.from_rules(["The reply is kind."], judge_url=url, overrides=settings)
    (found,) = (
        reward.evaluate([to_response("Hi", "Hello", "")]).rows(True)[0]["probabilities"].values()
    )
    assert found == (probability and pytest.approx(probability))
