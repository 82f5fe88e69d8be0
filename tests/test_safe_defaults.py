"""By default, no wrong figure, no wasted training, and no money, work or key is lost."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import servers
import yaml
from conftest import BARE_JUDGE, REPOSITORY, RULES_ALONE, read_json, sets, write_rows
from servers import Http, between, chat_judge, chat_reply, last_message

from autorule import Reward, UsageError, audit_rules, distill_judge, export_pairs, win_rate
from autorule.judge.cache import FILE_NAME

INPUTS = REPOSITORY / "tests/inputs/rollouts"
REPLIES = [{"prompt": f"Q{n}", "response": f"alpha {n}"} for n in range(6)]


def likely(body):
    """Yes at 0.8 where the rule is met, and at 0.4 where it is not."""
    import math

    yes = 0.8 if servers.meets(last_message(body)) else 0.4
    top = [
        {"token": "Yes", "logprob": math.log(yes)},
        {"token": "No", "logprob": math.log(1 - yes)},
    ]
    reply = chat_reply("Yes")
    reply["choices"][0]["logprobs"] = {"content": [{"top_logprobs": top}]}
    return reply


@pytest.fixture
def score(autorule, rules_file):
    write_rows("replies.jsonl", REPLIES)
    command = ["score", "--rules", rules_file, "--input=replies.jsonl"]
    return lambda server, *flags, expect=0: autorule(
        *command, "--judge-url", server.url, *flags, expect=expect
    )


def test_a_rubrics_score_is_its_weight(autorule, serve):
    def judge(body):
        word = {"interval": "watering"}.get(word := last_message(body).split()[-1].strip("."), word)
        return chat_reply("Yes" if word in between(last_message(body), "reply") else "No")

    file = INPUTS / "rubric-score-is-the-weight.jsonl"
    result = autorule(
        "score", "--input", file, "--map=rules=rubric_json", "--judge-url", serve(judge).url
    )
    assert [row["score"] for row in result.rows] == [0.75, 0.25, -0.5]
    assert "not used: rubric_item_id, tags" in result.err


GOOD, BAD = "The reply says alpha.", "The reply says beta."


@pytest.mark.parametrize(
    "rubric",
    [
        {"rubrics": [{"criterion": GOOD, "value": 2}, {"criterion": BAD, "value": -1}]},
        [{"rubric": {"text": GOOD, "points": 2}}, {"rubric": {"text": BAD, "points": -1}}],
        [
            {"criterion": {"text": GOOD}, "meta": {"score": "2"}},
            {"criterion": {"text": BAD}, "meta": {"score": "-1"}},
        ],
        [json.dumps({"text": GOOD, "weight": 2}), json.dumps({"text": BAD, "weight": -1})],
        {GOOD: {"weight": 2}, BAD: {"weight": -1}},
        {"criteria": [GOOD, BAD], "scores": [2, -1]},
        [
            {"question": GOOD, "weight": 2, "pass_criteria": "YES"},
            {"question": BAD, "pass_criteria": "NO"},
        ],
        [{"description": GOOD, "weight": 2}, {"description": BAD, "weight": 1, "type": "negative"}],
    ],
)
def test_a_rubric_keeps_its_weights_however_it_is_wrapped(serve, rubric):
    nothing = {"text": "It is long.", "kind": "penalty", "check": {"min_chars": 99}}
    reward = Reward.from_rules([nothing], judge_url=serve(chat_judge).url, overrides=BARE_JUDGE)
    rows = reward.score(["Hi"] * 2, ["alpha", "beta"], [rubric] * 2)
    assert [row["score"] for row in rows] == [1, -0.5]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"text": GOOD, "gewicht": -4}, "'gewicht' holds a number"),
        ({"text": GOOD, "points": 2, "score": 1}, "could each be the weight"),
        ({"text": [GOOD, BAD]}, "must be text"),
    ],
)
def test_a_rubric_item_that_is_in_doubt_is_refused(item, cause):
    reward = Reward.from_rules([{"text": "It is long.", "check": {"min_chars": 99}}])
    with pytest.raises(UsageError, match=cause):
        reward.score(["Hi"], ["alpha"], [[item]])


def test_a_run_with_no_gradient_says_so_and_why(autorule, chat_model):
    Path("rules.yaml").write_text("- {text: It has an e., check: {contains: e}}")
    config = INPUTS / "short-run-without-signal-unwarned.yaml"
    flags = ["--config", config, "--rules=rules.yaml", "--policy", chat_model]
    for out, steps in (("short", 8), ("long", 12)):
        said = autorule("train", *flags, "--out", out, *sets(grpo__trainer__max_steps=steps)).err
        assert said.count("Nothing was learnt") == 1
        assert "truncated at the length limit" in said
        assert "credit_truncated=false" not in said
    autorule("report", "short")
    assert "Nothing was learnt" in Path("short/report.html").read_text()


@pytest.mark.parametrize("flags", [[], RULES_ALONE])
def test_training_refuses_a_judge_that_fails_its_check(train, serve, flags):
    judge = [
        "--judge-url",
        serve(lambda _: chat_reply("Yes")).url,
        "--set=judge.startup_check=true",
    ]
    assert "failed its start-up check" in train(*judge, *flags, expect=2).err
    assert not list(Path("run").glob("*/model"))


def test_training_refuses_thresholds_that_were_fitted_to_another_judge(autorule, train, serve):
    Path("mine.txt").write_text("The reply says Thank.")
    first = serve(likely, id="first")
    flags = ["--dataset=helpdesk", "--judge-url", first.url, "--set=select.strict=false"]
    autorule("select", "--rules=mine.txt", *flags, "--out=fit")
    fitted = yaml.safe_load((file := Path("fit/select/rules.yaml")).read_text())
    fitted["rules"][0]["threshold"] = 0.7
    file.write_text(yaml.safe_dump(fitted))
    assert "was fitted with the judge first" in train("--rules", file, expect=2).err
    train("--rules", file, "--judge-url", first.url, *RULES_ALONE)


def test_a_second_judge_takes_the_rows_own_rules_too(train, serve):
    first, second = serve(chat_judge), serve(chat_judge)
    rows = [{"prompt": f"Q{n}", "own": ["The reply says gamma."]} for n in range(40)]
    data = [
        "--dataset",
        write_rows("prompts.jsonl", rows),
        "--map=rules=own",
        "--judge-url",
        first.url,
    ]
    monitor = sets(grpo__monitor={"every": 2, "prompts": 2}, second_judge={"url": second.url})
    train(*data, *RULES_ALONE, *monitor)
    assert any("says gamma" in last_message(each) for each in second.requests)


def test_an_audit_keeps_to_prompts_that_a_distilled_judge_never_saw(serve, cross_encoder):
    rules, url = ["The reply says Thank."], serve(chat_judge).url
    settings = {"distill.epochs": 0, "audit.probe_prompts": 0}

    def audit(name, rows):
        replies = [{"prompt": r["prompt"], "response": r["chosen"]} for r in rows]
        distill_judge(
            rules, out=name, replies=replies, judge_url=url, base=cross_encoder, overrides=settings
        )
        return audit_rules(rules, "helpdesk", judge=name, overrides=settings)

    train, test = (export_pairs("helpdesk", split=name).rows for name in ("train", "test"))
    assert 0 < audit("some", train[:30] + test[:10]).pairs <= len(test) - 10
    with pytest.raises(UsageError, match="no pair is held out"):
        audit("all", train[:30] + test)


def test_pass_rates_count_replies_that_pass(autorule, serve, cross_encoder):
    rows = [{"prompt": f"Q{n}", "response": "beta" if n % 3 else "alpha"} for n in range(24)]
    Path("rules.txt").write_text(GOOD)
    policies = ["--policy", write_rows("a.jsonl", rows), "--baseline=a.jsonl", "--rules=rules.txt"]
    flags = ["--judge-url", serve(likely).url, "--evaluator", cross_encoder, "--out=run"]
    command = ["eval", *policies, *flags, "--set=reward.probabilities=true"]
    lines = autorule(*command).out.splitlines()
    for title, figure in {GOOD: "33%", "Mean pass rate": "33%", "Rule score": "53%"}.items():
        assert figure in next(line for line in lines if title in line)

    metrics = read_json("run/eval/metrics.json")
    for figures in metrics["policies"].values():  # As an earlier release stored them.
        del figures["mean_pass_rate"]
        figures["pass_rates"][0]["rate"]["value"] = 0.53
    Path("run/eval/metrics.json").write_text(json.dumps(metrics))
    assert "33%" in next(line for line in autorule(*command).out.splitlines() if GOOD in line)


def test_a_length_controlled_rate_lies_well_inside_its_interval():
    rows = [
        {
            "instruction": f"Q{n}",
            "output_1": "x" * 50,
            "output_2": "x" * (45 + n % 11),
            "preference": 1 + (n % 4 > 0),
        }
        for n in range(24)
    ]
    found = win_rate(rows)
    low, high = found["lc_win_rate_interval"]
    assert low + 10 < found["lc_win_rate"] < high - 5
    assert found["lc_win_rate"] == pytest.approx(75, abs=4)


def test_rank_and_review_follow_the_setting_for_probabilities(autorule, serve):
    Path("rules.txt").write_text(GOOD)
    judge = ["--rules=rules.txt", "--judge-url", serve(likely).url]
    several = write_rows("several.jsonl", [{"prompt": "Hi", "responses": ["alpha", "beta"]}])
    pairs = write_rows("pairs.jsonl", [{"prompt": "Hi", "chosen": "alpha", "rejected": "beta"}])
    Path("off.yaml").write_text("reward: {probabilities: false}")
    for flags, margin in (
        ([], 0.4),
        (["--set=reward.probabilities=false"], 1),
        (["--config=off.yaml"], 1),
    ):
        (ranked,) = autorule("rank", "--input", several, "--pairs", *judge, *flags).rows
        (reviewed,) = autorule("data", "review", pairs, *judge, *flags).rows
        assert ranked["margin"] == reviewed["margin"] == pytest.approx(margin)


def test_a_cap_counts_reasoning_that_only_the_total_shows(score, serve):
    usage = {"usage": {"prompt_tokens": 100, "completion_tokens": 1, "total_tokens": 3101}}
    server = serve(lambda body: chat_judge(body) | usage)
    result = score(
        server, *sets(judge__price={"input": 0, "output": 10}), "--max-cost=0.2", expect=1
    )
    assert 0 < (bill := len(server.requests) * 0.03001) <= 0.2
    assert f"a cost of {bill:.5f}".rstrip("0") in result.err


def test_output_that_an_outage_cut_short_exits_with_1_and_a_rerun_finishes_it(
    autorule, serve, rules_file
):
    server = serve(None)
    pairs = [{"prompt": f"Q{n}", "chosen": "alpha", "rejected": "no"} for n in range(9)]
    several = [{"prompt": f"P{n}", "responses": ["alpha", "no"]} for n in range(9)]
    flags = ["--rules", rules_file, "--judge-url", server.url, "--set=judge.retries=0"]
    for command in (
        ["data", "review", write_rows("pairs.jsonl", pairs), "--keep=agree"],
        ["rank", "--input", write_rows("several.jsonl", several), "--pairs"],
    ):
        server.script = lambda body: Http(503) if "7<" in last_message(body) else chat_judge(body)
        short = autorule(*command, *flags, expect=1)
        assert len(short.rows) == 8
        assert "run the same command again" in short.err
        assert "ties" not in short.err
        server.script, server.requests = chat_judge, []
        assert (len(autorule(*command, *flags).rows), len(server.requests)) == (9, 4)


@pytest.mark.parametrize("names", [("judge", "judge"), ("/a/model.gguf", "/b/model.gguf")])
def test_two_servers_never_share_verdicts(score, serve, names):
    yes, no = (
        serve(lambda _, w=word: chat_reply(w), id=name)
        for word, name in zip(("Yes", "No"), names, strict=True)
    )
    assert [score(server).rows[0]["score"] for server in (yes, no, yes)] == [1, 0, 1]
    assert len(yes.requests) == len(no.requests)


def test_an_audit_with_a_second_server_is_not_the_first_ones(autorule, serve):
    Path("rules.txt").write_text("The reply says Thank.")
    flags = ["audit", "--rules=rules.txt", "--dataset=helpdesk", "--set=audit.probe_prompts=0"]
    for server in (serve(chat_judge), serve(chat_judge)):
        autorule(*flags, "--judge-url", server.url)
        assert server.requests


def earlier_cache(monkeypatch, score, *known):
    """As it was kept in the temporary folder, by the model's name alone."""
    with monkeypatch.context() as patch:
        patch.setattr("autorule.judge.loading._of_its_server", lambda judge, *_: judge)
        for server in known:
            score(server)
            server.requests.clear()
    folder = Path(tempfile.gettempdir()) / f"autorule-{os.getuid()}"
    shutil.move(f".cache/autorule/{FILE_NAME}", folder)
    return folder


def test_earlier_verdicts_are_taken_over_by_the_server_that_gave_them(monkeypatch, score, serve):
    own, other = serve(chat_judge), serve(chat_judge)
    folder = earlier_cache(monkeypatch, score, own)
    score(other)
    shutil.rmtree(folder)
    score(own)
    assert (len(own.requests), len(other.requests)) == (0, 20)


def test_earlier_verdicts_that_two_servers_shared_are_asked_again(monkeypatch, score, serve):
    first, second = serve(chat_judge), serve(chat_judge)
    earlier_cache(monkeypatch, score, first, second)
    score(second)
    assert len(second.requests) == 20


def test_a_locked_cache_is_waited_for_once_and_loses_no_answer(monkeypatch, score, serve):
    score(serve(chat_judge))
    server, waits, connect = serve(chat_judge), [], sqlite3.connect

    def noting(path, seconds):
        waits.append(seconds * (Path(path).name == FILE_NAME))
        return connect(path, 0)

    with closing(connect(f".cache/autorule/{FILE_NAME}")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(sqlite3, "connect", noting)
        score(server, "--max-calls=12", expect=1)
        assert sum(waits) <= 2
    score(server)
    assert len(server.requests) == 20


def test_a_capped_run_goes_on_where_the_cache_cannot_be_written(score, serve):
    Path("cache").write_text("A file stands where the folder should.")
    server, flags = serve(chat_judge), ["--set=judge.cache_dir=cache", "--max-calls=12"]
    assert "is saved" in score(server, *flags, expect=1).err
    score(server, *flags)
    assert len(server.requests) == 20
    assert "pays for them again" in score(server, *flags, "--set=judge.cache=false", expect=1).err


def test_a_loopback_judge_is_not_called_through_a_proxy(monkeypatch, autorule, score, serve):
    judge, proxy = serve(chat_judge), serve(chat_judge)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
    score(judge)
    autorule("serve", "wait", judge.url, "--timeout=0")
    assert (len(judge.requests), proxy.requests) == (20, [])


def test_a_key_in_extra_body_is_sent_and_never_saved(monkeypatch, autorule, serve):
    Path("rules.txt").write_text("The reply says Thank.")
    server, body = serve(chat_judge), {"auth": {"api_key": "opensesame"}, "top_k": 3}
    flags = ["--rules=rules.txt", "--dataset=helpdesk", "--judge-url", server.url, "--out=run"]
    autorule("select", *flags, *sets(judge__extra_body=body))
    assert not [f for f in Path("run").rglob("*.*") if b"opensesame" in f.read_bytes()]
    assert "AUTORULE_JUDGE_AUTH_API_KEY" in autorule("audit", "--out=run", expect=2).err
    monkeypatch.setenv("AUTORULE_JUDGE_AUTH_API_KEY", "opensesame")
    assert "already finished" in autorule("select", "--out=run").err
    autorule("audit", "--out=run")
    assert all(each["auth"] == body["auth"] for each in server.requests)


@pytest.mark.parametrize(
    "echoed", [r"ab\/cd+ef", r"ab\u002Fcd\u002bef", "ab%2Fcd%2Bef", "ab/cd+ef"]
)
def test_an_echoed_key_is_not_printed(monkeypatch, score, serve, echoed):
    monkeypatch.setenv("KEY", "ab/cd+ef")
    server = serve(lambda _: Http(401, f'{{"error": "Bad key {echoed}"}}'.encode()))
    assert "Bad key [key]" in score(server, "--set=judge.api_key_env=KEY", expect=1).err


def test_the_reward_server_needs_a_key_beyond_loopback(autorule, monkeypatch, rules_file):
    monkeypatch.delenv("AUTORULE_API_KEY", raising=False)
    refusal = autorule("serve", "reward", "--rules", rules_file, "--host=0.0.0.0", expect=2)
    assert "Export a key as AUTORULE_API_KEY" in refusal.err


@pytest.mark.parametrize("first", ["autorule", "huggingface_hub.constants"])
def test_telemetry_is_off_in_python_too(first):
    code = f"import {first}, autorule, huggingface_hub.constants as c\n"
    code += "print(c.HF_HUB_DISABLE_TELEMETRY)"
    bare = {k: v for k, v in os.environ.items() if not ("TELEMETRY" in k or k == "DO_NOT_TRACK")}
    assert subprocess.check_output([sys.executable, "-c", code], env=bare, text=True) == "True\n"
