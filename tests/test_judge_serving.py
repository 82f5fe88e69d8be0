"""Padding, replicas, other servers, the start-up check and the layout comparison."""

import json
import os
import threading
import time

import pytest
import tiny
from conftest import BARE_JUDGE, free_port, sets, write_rows
from servers import Http, between, chat_judge, chat_reply, last_message

from autorule import Reward


@pytest.fixture
def reward_at(rules_file):
    def build(url, **settings):
        judge = {f"judge.{key}": value for key, value in settings.items()}
        return Reward.from_config(
            overrides={"rules": rules_file, "judge.url": url} | BARE_JUDGE | judge
        )

    return build


@pytest.fixture
def score(autorule, rules_file):
    rows = write_rows(
        "in.jsonl", [{"prompt": "Hi", "response": text} for text in ("alpha", "beta")]
    )
    return lambda *arguments, command="score", **options: autorule(
        command, "--rules", rules_file, "--input", rows, *arguments, **options
    )


def scores(reward, prompts, replies):
    return [row["score"] for row in reward.score(prompts, replies)]


@pytest.mark.parametrize("block", [16, 128])
def test_the_shared_prefix_fills_whole_blocks_of_the_servers_cache(reward_at, serve_vllm, block):
    server = serve_vllm(
        lambda _: f'vllm:cache_config_info{{block_size="{block}",engine="0"}} 1.0\n'
    )
    replies = [f"alpha{' so' * n}" for n in range(20)]
    assert scores(reward_at(server.url), ["Hi"] * 20, replies) == [0.5] * 20

    decode = tiny.chat_tokenizer().decode
    for request in server.requests:
        shared = os.path.commonprefix(request["prompt"])  # noqa: RUF071
        assert decode(shared[: len(shared) // block * block]).endswith("true of the reply?\n")


def test_a_conversation_stays_on_one_replica(reward_at, serve_vllm):
    first, second = serve_vllm(), serve_vllm()
    prompts = [f"Question {n}" for n in range(30)] * 2
    reward_at(first.url, replicas=[second.url]).score(prompts, ["alpha"] * 30 + ["beta"] * 30)

    decode = tiny.chat_tokenizer().decode
    seen = [
        {between(decode(request["prompt"][0]), "conversation") for request in server.requests}
        for server in (first, second)
    ]
    assert all(seen)
    assert not seen[0] & seen[1]


def test_work_fails_over_from_a_dead_and_a_failing_replica(reward_at, serve_vllm):
    failing, healthy = serve_vllm(), serve_vllm()
    failing.script = lambda _: Http(503)
    dead = f"http://127.0.0.1:{free_port()}/v1"
    reward = reward_at(dead, replicas=[failing.url, healthy.url], retries=0, concurrency=1)

    assert scores(reward, [f"Q{n}" for n in range(30)], ["alpha"] * 30) == [0.5] * 30
    assert len(failing.requests) <= 2  # It is rested, not tried for every call.


def test_concurrency_is_bounded(reward_at, serve):
    slots, overflows = threading.Semaphore(3), []

    def script(body):
        if not slots.acquire(blocking=False):
            overflows.append(body)
            return Http(400)
        time.sleep(0.01)
        slots.release()
        return chat_judge(body)

    reward_at(serve(script).url, concurrency=3).score([f"Q{n}" for n in range(20)], ["a"] * 20)
    assert overflows == []


def test_a_server_that_refuses_logprobs_is_asked_for_one_word(reward_at, serve):
    refusal = Http(400, {"error": {"message": "logprobs are not supported"}})
    server = serve(lambda body: refusal if "logprobs" in body else chat_judge(body))
    assert scores(reward_at(server.url, concurrency=1), ["Hi"] * 2, ["alpha", "none"]) == [0.5, 0]
    assert sum("logprobs" in body for body in server.requests) == 1


def test_the_start_up_check_refuses_a_judge_that_is_not_answering(score, serve, serve_vllm):
    for server in (serve_vllm(mass=0.001), serve(lambda _: chat_reply("<think>"))):
        result = score("--judge-url", server.url, expect=1)
        assert "no verdict on 8 of 8 known cases" in result.err
        assert result.out == ""


def test_the_start_up_check_warns_only_of_a_judge_that_cannot_tell(score, serve):
    def knows(body):
        question = last_message(body)
        about_space = "planet." in question.splitlines()[-1] or "astronomy" in question
        return chat_reply("Yes" if about_space == ("Jupiter" in question) else "No")

    assert "cannot tell" in score("--judge-url", serve(lambda _: chat_reply("Yes")).url).err
    said = score("--judge-url", serve(knows).url).err
    assert "8 of 8 known cases right" in said
    assert "cannot tell" not in said


def test_the_start_up_check_reports_the_servers_own_cache_counters(score, serve_vllm):
    def metrics(server):
        calls = len(server.requests)
        return (
            f'vllm:prefix_cache_queries_total{{engine="0"}} {500 + 100 * calls}\n'
            f'vllm:prefix_cache_hits_total{{engine="0"}} {60 * calls}\n'
        )

    assert "60% of prompt tokens" in score("--judge-url", serve_vllm(metrics).url).err


def test_the_papers_layout_puts_the_rule_first(score, serve):
    server = serve(chat_judge)
    result = score("--judge-url", server.url, *sets(judge__layout="rule_first"))
    assert [row["score"] for row in result.rows] == [0.5, 0.5]
    question = last_message(server.requests[-1])
    assert question.index("The reply says") < question.index("<conversation>")


def test_compare_layouts_counts_the_verdicts_that_differ(score, serve):
    def script(body):
        lenient = "Rule:\nThe reply says beta" in last_message(body)
        return chat_reply("Yes") if lenient else chat_judge(body)

    report = json.loads(score("--judge-url", serve(script).url, command="compare-layouts").out)
    assert (report["verdicts"], report["agreement"]["value"]) == (4, 0.75)
    assert report["pass_rates"] == {"conversation_first": 0.5, "rule_first": 0.75}


@pytest.mark.parametrize(("count", "sizes"), [(1024, [1024]), (1025, [1024, 1])])
def test_a_request_keeps_within_vllms_limit_on_prompts(serve_vllm, count, sizes):
    server = serve_vllm()
    rules = [f"Rule {n} says {'alpha' if n == count - 1 else 'beta'}." for n in range(count)]
    reward = Reward.from_rules(rules, judge_url=server.url, overrides=BARE_JUDGE)
    (row,) = reward.score(["Hi"], ["alpha"])
    assert [len(body["prompt"]) for body in server.requests] == sizes
    assert list(row["verdicts"].values()) == [0] * (count - 1) + [1]
