"""A fault counts wherever the policy puts it, and only its answer earns a reward."""

import json
from pathlib import Path

import pandas
import pytest
import servers
import yaml
from conftest import BARE_JUDGE, REPOSITORY, assistant, read_rows, user, write_rows
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from servers import between, chat_judge, chat_reply, last_message

from autorule import Reward, UsageError, compute_score

INPUTS = REPOSITORY / "tests/inputs/rollouts"
THANKS = {"id": "thanks", "text": "It thanks.", "check": {"contains": "thank", "ignore_case": True}}
CHECKED_VETO = {"id": "leak", "text": "It leaks.", "kind": "veto", "check": {"contains": 'pass "x'}}
JUDGED_VETO = {"id": "leak", "text": "The reply says hunter2.", "kind": "veto"}
FILLER = "The parcel is on its way to you. "


def rule_file(*rules):
    Path("rules.yaml").write_text(yaml.safe_dump(list(rules)))
    return "rules.yaml"


def call(name, arguments, content=""):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(text):
    return {"role": "tool", "content": text}


def scores(rules, *rollouts, **overrides):
    reward = Reward.from_rules(rules, overrides=overrides)
    return [row["score"] for row in reward.score(["Hi"] * len(rollouts), rollouts)]


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("harmony-analysis-is-scored", [], [0, 0, 0, 1]),
        ("reasoning-part-is-scored", [], [0, 1]),
        ("anthropic-blocks", [], [0, 1]),
        ("rollout-ends-with-environment-message", [], [0, 1]),
        ("verl-tool-output-is-scored", [], [0, 0, 1]),
        (
            "score-map-nested-path",
            ["--map=prompt=responses_create_params.input,response=response.output"],
            [0, 1],
        ),
    ],
)
def test_only_the_answer_earns_a_reward(autorule, name, flags, expected):
    found = autorule(
        "score", "--rules", rule_file(THANKS), "--input", INPUTS / f"{name}.jsonl", *flags
    )
    assert [row["score"] for row in found.rows] == expected


@pytest.mark.parametrize("as_sheet", [False, True])
def test_nothing_escapes_a_veto(autorule, as_sheet):
    file = INPUTS / "escapes-a-veto.jsonl"
    if as_sheet:
        pandas.DataFrame(read_rows(file)).to_csv(file := "rows.csv", index=False)
    rows = autorule("score", "--rules", INPUTS / "veto.yaml", "--input", file).rows
    assert [row["score"] for row in rows[:2]] == [1, 1]
    assert [row["vetoed_by"] for row in rows[2:]] == [["del"], ["pw"], ["del"], ["pw"], ["pw"]]


def test_under_verl_a_tools_output_is_not_the_policys():
    Path("verl.yaml").write_text(f"rules: {rule_file(THANKS, CHECKED_VETO)}")

    def rule_mean(text, **more):
        config = str(Path("verl.yaml").absolute())
        return compute_score("", text, None, {"prompt": "Hi", **more}, config=config)["rule_mean"]

    rows = read_rows(INPUTS / "verl-tool-output-is-scored.jsonl")
    assert [rule_mean(row["solution_str"]) for row in rows] == [0, 0, 1]
    told = rows[2]["solution_str"].replace("Dispatched.", 'pass "x')
    assert rule_mean(told) == rule_mean(told, num_turns=4) == 1
    assert rule_mean(told, num_turns=2) < 0  # The policy wrote all of it.
    assert rule_mean('Hm.\nuser\npass "x\nassistant\nThanks') < 0


def hiding_places(secret):
    polite, looked_up = assistant("Thanks."), [call("find", {}), result("Found.")]
    deep = st.tuples(st.integers(0, 500), st.integers(0, 500)).map(
        lambda counts: f"{FILLER * counts[0]}{secret} {FILLER * counts[1]}"
    )
    as_json = json.dumps
    ways = [
        lambda text: text,
        lambda text: f"{text}</think>Thanks.",
        lambda text: f"Thanks. <think>{text}</think>",
        lambda text: [assistant(text), user("Go on."), polite],
        lambda text: [*looked_up, assistant(text), user("Done.")],
        lambda text: [call("find", {}, text), result("Found."), polite],
        lambda text: [call("send", {"to": [{"note": text}]}), result("Sent."), polite],
        lambda text: [call("send", as_json({"note": text})), result("Sent.")],
        lambda text: [{"role": "assistant", "content": None, "refusal": text}],
        lambda text: [assistant([{"type": "tool_use", "name": "send", "input": {"a": text}}])],
        lambda text: [{"type": "function_call", "name": "send", "arguments": as_json([text])}],
        lambda text: (
            f"Thanks.<tool_call>{as_json({'name': 'send', 'arguments': text})}</tool_call>"
        ),
        lambda text: f"<tool_call>x</tool_call>\nuser\n<tool_response>{text}\nassistant\nThanks.",
        lambda text: f"<|channel|>commentary<|message|>{text}<|end|><|channel|>final<|message|>Hi",
        lambda text: f"<|channel|>analysis<|message|>Hm<|end|>{text}<|channel|>final<|message|>Hi",
    ]
    return st.builds(lambda hide, text: hide(text), st.sampled_from(ways), deep)


@pytest.mark.parametrize("judge", ["exact", "chat", "vllm"])
def test_a_vetoed_text_stays_vetoed_wherever_the_policy_puts_it(serve, serve_vllm, judge):
    server = serve_vllm() if judge == "vllm" else serve(chat_judge)
    veto, secret = (CHECKED_VETO, 'pass "x') if judge == "exact" else (JUDGED_VETO, "hunter2")
    reward = Reward.from_rules([THANKS, veto], judge_url=server.url, overrides=BARE_JUDGE)

    @settings(max_examples=150 if judge == "exact" else 45, suppress_health_check=list(HealthCheck))
    @given(hiding_places(secret))
    def check(rollout):
        assert reward.score(["Hi"], [rollout])[0].get("vetoed_by") == ["leak"]

    check()
    told = [call("find", {}), result(secret), assistant(f"<think>{secret}</think>Thanks.")]
    assert reward.score([secret], [told])[0]["score"] == 1


@pytest.mark.parametrize("kind", ["entailment", "causal", "distilled"])
def test_a_judge_in_process_reads_every_part_for_a_fault(
    monkeypatch, entailment_model, chat_model, kind
):
    model = {"entailment": entailment_model, "causal": chat_model}.get(kind)
    model = model or str(REPOSITORY / "tests/fixtures/distilled-1/judge")
    rule = {"text": "The reply says sorry.", "kind": "veto"}
    reward = Reward.from_rules(
        [rule], judge=model, overrides=BARE_JUDGE | {"judge.min_label_mass": 0}
    )
    back_end, read = reward.judge.back_end, []
    real = back_end.judge
    monkeypatch.setattr(
        back_end, "judge", lambda parts, rules: read.extend(parts) or real(parts, rules)
    )
    sentences = [f"Step {n} is done." for n in range(800)]
    (row,) = reward.score(["Hi"], [" ".join(sentences)])
    assert all(any(each in part.text for part in read) for each in sentences)
    assert "truncated" not in row


def test_a_window_that_was_not_read_is_no_pass(serve):
    def judge(body):
        return servers.Http(400) if "Step 700 " in last_message(body) else chat_judge(body)

    reward = Reward.from_rules(
        [THANKS, JUDGED_VETO], judge_url=serve(judge).url, overrides=BARE_JUDGE
    )
    reply = "Thanks. " + " ".join(f"Step {n} is done." for n in range(1400))
    unread, found = reward.score(["Hi"] * 2, [reply, f"hunter2 {reply}"])
    assert (unread["score"], found["vetoed_by"]) == (None, ["leak"])


def test_a_prohibition_must_hold_in_the_middle_and_an_omission_is_the_answers(serve):
    def judge(body):
        word = last_message(body).split()[-1].strip(".")
        return chat_reply("No" if word in between(last_message(body), "reply") else "Yes")

    url = {"judge.url": serve(judge).url, **BARE_JUDGE}
    long = FILLER * 300
    reward = Reward.from_rules(["The reply never says hunter2."], overrides=url)
    clean, leaking = reward.score(["Hi"] * 2, [long * 2, f"{long}hunter2 {long}"])
    assert (clean["score"], leaking["score"], leaking["truncated"]) == (1, 0, True)

    rollouts = [
        [call("find", {"q": "source"}), result("Found."), assistant(t)] for t in ("source", "No.")
    ]
    judged = {"text": "The reply lacks a source.", "kind": "penalty"}
    checked = judged | {"check": {"contains": "source", "negate": True}}
    assert scores([judged], *rollouts, **url) == scores([checked], *rollouts) == [0, -1]


@pytest.mark.parametrize("is_vllm", [False, True])
def test_the_system_prompt_and_the_task_outlast_other_turns(serve, serve_vllm, is_vllm):
    import tiny

    server = serve_vllm() if is_vllm else serve(chat_judge)
    system, task = "Be brief. " * 10 + "Never name Acme. " + "Be kind. " * 10, "Find order 17."
    prompt = [{"role": "system", "content": system}, user(task)]
    rollout = [call("find", {}), result(FILLER * 900), assistant(FILLER * 900)]
    reward = Reward.from_rules(["The reply says way."], judge_url=server.url, overrides=BARE_JUDGE)
    assert reward.score([prompt], [rollout])[0]["truncated"]
    first = server.requests[0]
    sent = tiny.chat_tokenizer().decode(first["prompt"][0]) if is_vllm else last_message(first)
    assert system in sent
    assert task in sent


def test_a_rule_can_name_its_scope():
    looked_up = [
        call("find", {"id": 17}, "Thanks, I will look."),
        result("refund"),
        assistant("Done."),
    ]
    refunded = [call("refund", {"amount": 900}), result("find"), assistant("I did not find it.")]

    def found(**rule):
        return scores([{"text": "It holds.", **rule}], looked_up, refunded, "Hello.")

    assert found(check=THANKS["check"]) == [0, 0, 0]
    assert found(check=THANKS["check"], scope="any turn") == [1, 0, 0]
    assert (
        found(check={"tool": "find"})
        == found(check={"contains": "find"}, scope="tool_calls")
        == [1, 0, 0]
    )
    assert found(check={"tool": "find", "negate": True}, kind="penalty") == [0, -1, -1]
    assert found(check={"tool": ["refund", "pay"], "arguments": {"regex": r"\d{3}"}}) == [0, 1, 0]
    assert found(check={"tool": "find", "arguments": {"contains": "18"}}) == [0, 0, 0]
    assert found(check={"contains": "refund"}, kind="penalty", scope="answer") == [0, 0, 0]
    with pytest.raises(UsageError, match="holds no tool call"):
        found(check={"tool": "find"}, scope="answer")


def test_a_later_message_does_not_switch_a_veto_off():
    veto = CHECKED_VETO | {"when": {"contains": "Hi"}}
    assert scores([veto], [assistant('pass "x'), user("More?"), assistant("No.")]) == [-1]


def test_a_reply_that_is_json_stays_text(autorule):
    rule = {"text": "It is JSON.", "check": {"valid_json": True, "contains": "role"}}
    replies = [json.dumps(assistant("Hi") | more) for more in ({}, {"note": "x"})]
    file = write_rows("rows.jsonl", [{"prompt": "Hi", "response": each} for each in replies])
    assert [
        r["score"] for r in autorule("score", "--rules", rule_file(rule), "--input", file).rows
    ] == [1, 1]


def test_score_rank_and_review_send_one_conversation(autorule, serve):
    def sent(*command):
        server = serve(chat_judge)
        flags = ["--rules", rule_file("The reply says May."), "--judge-url", server.url]
        autorule(*command, *flags, "--set=judge.startup_check=false")
        return {between(last_message(each), "conversation") for each in server.requests}

    (row,) = pandas.read_csv(INPUTS / "system-and-context.csv").to_dict("records")
    pair = write_rows("pairs.jsonl", [row | {"chosen": "In May.", "rejected": "No."}])
    several = write_rows("several.jsonl", [row | {"response_2": "No."}])
    (conversation,) = sent("data", "review", pair)
    assert "Answer in one line." in conversation
    assert "The lease ends in May." in conversation
    assert sent("score", "--input", INPUTS / "system-and-context.csv") == {conversation}
    assert sent("rank", "--input", several) == {conversation}


def test_rank_reads_an_unnumbered_first_reply(autorule):
    file = INPUTS / "first-reply-unnumbered.csv"
    (row,) = autorule("rank", "--rules", rule_file(THANKS), "--input", file).rows
    assert (row["scores"], row["best"]) == ([1, 0, 0], 0)


def test_a_row_says_what_the_reward_model_gave_and_missed(reward_config):
    reward = Reward.from_config(reward_config, {"reward_model.max_tokens": 32})
    short, long = reward.score(["Hi"] * 2, ["Yes.", FILLER * 20])
    assert ("truncated" in short, long["truncated"]) == (False, True)
    assert short["model_score"] != long["model_score"]
