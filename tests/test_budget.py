import random
import re
import time
from pathlib import Path

import pytest
from conftest import RULES_ALONE, sets, write_rows
from servers import Http, chat_judge, chat_reply, last_message, likes_e, reasoning_teacher

PRICE = {"input": 2, "output": 10}
REPLIES = [{"prompt": f"Question {n}", "response": "alpha " * (n % 2) + f"{n}"} for n in range(30)]


def billed(script):
    def with_usage(body):
        read = sum(len(message["content"]) for message in body["messages"]) // 4
        return script(body) | {"usage": {"prompt_tokens": read, "completion_tokens": 3}}

    return with_usage


def cost_of(requests):
    read = sum(sum(len(m["content"]) for m in body["messages"]) // 4 for body in requests)
    return (read * PRICE["input"] + 3 * len(requests) * PRICE["output"]) / 1e6


def with_logprobs(body):
    yes = -0.1 if likes_e(body) == chat_reply("Yes") else -2.4
    top = [{"token": "Yes", "logprob": yes}, {"token": "No", "logprob": -2.5 - yes}]
    reply = chat_reply("Yes")
    reply["choices"][0]["logprobs"] = {"content": [{"top_logprobs": top}]}
    return reply


def expected(result):
    """The dry run's sums: calls, prompt tokens, and so on."""
    (line,) = [line for line in result.out.splitlines() if line.startswith("all ")]
    return [float(cell.replace(",", "")) for cell in line.split()[1:]]


@pytest.fixture
def commands(rules_file):
    replies = write_rows("replies.jsonl", REPLIES)
    groups = [
        {"prompt": r["prompt"], "responses": [r["response"], "beta", "beta"]} for r in REPLIES
    ]
    pairs = [{"prompt": r["prompt"], "chosen": r["response"], "rejected": "no"} for r in REPLIES]
    labels = [r | {"labels": {"The reply says alpha.": n % 2}} for n, r in enumerate(REPLIES)]
    data = ["--dataset=helpdesk", "--out=run", *sets(data__max_select=20, data__max_test=20)]
    other = write_rows("other.jsonl", [r | {"response": "beta"} for r in REPLIES])
    return {
        "score": ["score", "--input", replies],
        "explain": ["score", "--input", replies, "--explain"],
        "rank": ["rank", "--input", write_rows("groups.jsonl", groups)],
        "review": ["data", "review", write_rows("pairs.jsonl", pairs * 2)],
        "select": ["select", *data, "--keep", rules_file, *sets(select__strict=False)],
        "audit": ["audit", *data, *sets(audit__probe_prompts=3)],
        "check": ["judge", "check", "--labels", write_rows("labels.jsonl", labels)],
        "layouts": ["compare-layouts", "--input", replies],
        "eval": ["eval", "--policy", replies, "--policy", other, "--out=run"],
    }


@pytest.mark.parametrize(
    "name", ["score", "explain", "rank", "review", "select", "audit", "check", "layouts", "eval"]
)
def test_a_dry_run_estimates_the_bill_and_a_capped_run_continues(
    autorule, serve, commands, rules_file, name
):
    server = serve(
        billed(lambda body: with_logprobs(body) if "logprobs" in body else chat_reply("A"))
    )
    command = [*commands[name], "--rules", rules_file, "--judge-url", server.url]
    command += sets(judge__price=PRICE, evaluator={"url": server.url, "price": PRICE})
    calls, tokens, *_, cost = expected(autorule(*command, "--dry-run"))
    assert not server.requests
    assert not Path("run").exists()

    stopped = autorule(*command, "--max-calls=21", expect=1)
    assert len(server.requests) == 21
    assert "Stopped at --max-calls" in stopped.err
    assert "judge: 21 calls" in stopped.err
    if name not in ("check", "explain"):
        assert expected(autorule(*command, "--dry-run"))[0] == calls - 21

    autorule(*command, "--max-calls=10000")
    assert len(server.requests) == calls
    read = sum(len(m["content"]) for body in server.requests for m in body["messages"]) / 4
    assert tokens == pytest.approx(read, rel=0.1)
    if name not in ("eval", "explain"):  # Their answers' length is a guess.
        assert cost == pytest.approx(cost_of(server.requests), rel=0.1)


def test_a_vllm_judge_and_a_judge_of_words_alone_are_estimated(
    autorule, serve, serve_vllm, commands, rules_file
):
    vllm = serve_vllm()
    command = [*commands["score"], "--rules", rules_file, "--judge-url", vllm.url]
    calls, *_ = expected(autorule(*command, "--dry-run"))
    autorule(*command)
    assert len(vllm.requests) == calls == 2 + len(REPLIES)

    words = serve(chat_judge)
    command = [*commands["audit"], "--rules", rules_file, "--judge-url", words.url]
    unknown = autorule(*command, "--dry-run")
    more = int(re.search(r"determinism adds (\d+) calls", unknown.out)[1])
    autorule(*command, "--max-calls=8", expect=1)
    calls, *_ = expected(autorule(*command, "--dry-run"))
    autorule(*command)
    assert len(words.requests) == 8 + calls == expected(unknown)[0] + more


def test_extraction_is_estimated_and_continues(autorule, serve):
    teacher = serve(billed(reasoning_teacher))
    command = [
        "extract",
        "--dataset=helpdesk",
        "--pairs=40",
        "--teacher-url",
        teacher.url,
        "--out=run",
    ]
    calls, *_ = expected(autorule(*command, "--dry-run"))
    autorule(*command, "--max-calls=50", expect=1)
    left, *_ = expected(autorule(*command, "--dry-run"))
    result = autorule(*command)
    assert left == pytest.approx(len(teacher.requests) - 50, abs=1)
    assert len(teacher.requests) == pytest.approx(calls, rel=0.1)
    assert f"Spent on the teacher: {len(teacher.requests) - 50} calls" in result.err
    assert result.err.splitlines()[-1].startswith("Next:")
    assert "0 calls to make" in autorule(*command, "--dry-run").out


@pytest.mark.parametrize("concurrency", [1, 7, 64])
def test_no_cap_is_passed_though_calls_overlap_and_fail(
    autorule, serve, commands, rules_file, concurrency, monkeypatch
):
    monkeypatch.setattr("autorule.llm.endpoint._BACKOFF", lambda _: 0)
    luck, answered = random.Random(concurrency), []

    def script(body):
        time.sleep(luck.random() / 200)
        if luck.random() < 0.1:
            return Http(429)
        answered.append(body)
        return billed(chat_judge)(body)

    judge = serve(script)
    command = [*commands["score"], "--rules", rules_file, "--judge-url", judge.url]
    command += sets(judge__concurrency=concurrency, judge__price=PRICE)
    autorule(*command, "--max-calls=23", expect=1)
    assert len(judge.requests) == 23

    start = len(answered)
    stopped = autorule(*command, "--max-cost=0.007", expect=1)
    assert 0.004 < cost_of(answered[start:]) <= 0.007
    assert f"a cost of {cost_of(answered[start:]):.6f}".rstrip("0") in stopped.err

    assert len(autorule(*command).rows) == len(REPLIES)
    assert len(answered) == len({last_message(body) for body in answered})


def test_a_cost_cap_needs_prices_and_holds_without_token_counts(
    autorule, serve, commands, rules_file
):
    judge = serve(chat_judge)
    command = [
        *commands["score"],
        "--rules",
        rules_file,
        "--judge-url",
        judge.url,
        "--max-cost=0.01",
    ]
    assert "judge.price" in autorule(*command, expect=2).err
    assert not judge.requests
    assert "a cost of at most" in autorule(*command, *sets(judge__price=PRICE), expect=1).err
    assert 0 < cost_of(judge.requests) <= 0.01


def test_training_stops_at_a_cap_with_a_checkpoint(train, serve):
    judge = serve(likes_e)
    flags = ["--judge-url", judge.url, *RULES_ALONE, *sets(judge__startup_check=False)]
    assert expected(train(*flags, "--dry-run"))[0] == 16
    assert "Step 1 is saved" in train(*flags, "--max-calls=11", expect=1).err
    assert len(judge.requests) == 11
    train(*flags)
    assert len(judge.requests) == 16


def test_a_whole_run_is_estimated_as_far_as_its_rules_are_known(autorule, serve, tiny_config):
    teacher = serve(reasoning_teacher)
    plan = autorule("run", "--config", tiny_config, "--dry-run", *sets(teacher__url=teacher.url))
    assert expected(plan)[0] == pytest.approx(2 * 12, abs=3)
    assert "once extract has made the rules" in plan.out
    assert not teacher.requests


def test_a_cost_cap_holds_where_a_host_adds_a_prompt_of_its_own(
    autorule, serve, commands, rules_file
):
    usage = {"usage": {"prompt_tokens": 5000, "completion_tokens": 0}}
    judge = serve(lambda body: chat_judge(body) | usage)
    command = [*commands["score"], "--rules", rules_file, "--judge-url", judge.url]
    autorule(*command, *sets(judge__price=PRICE), "--max-cost=0.055", expect=1)
    assert 4 <= len(judge.requests) <= 5
