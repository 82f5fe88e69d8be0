import json
from pathlib import Path

import numpy as np
import pytest
from conftest import SHARED_DATA, assistant, read_json, read_rows, sets, user, write_rows
from servers import Http, between, chat_judge, chat_reply, last_message

PROMPTS = [{"prompt": f"Question {n}"} for n in range(10)]


@pytest.fixture
def evaluate(autorule):
    def run(*arguments, prompts=PROMPTS, out="run", expect=0):
        source = prompts if isinstance(prompts, str) else write_rows("prompts.jsonl", prompts)
        command = ["eval", "--prompts", source, "--out", out, *sets(eval__max_tokens=8), *arguments]
        result = autorule(*command, expect=expect)
        return result if expect else (read_json(f"{out}/eval/metrics.json"), result)

    return run


@pytest.fixture
def saying(serve):
    """A served policy, named for the one thing that it says."""
    return lambda text: f"{text.split()[0]}@{serve(lambda _: chat_reply(text)).url}"


def prefers_alpha(body):
    first = last_message(body).partition('<side name="B">')[0]
    return chat_reply("Let me see.\n**Verdict: A**" if "alpha" in first else "B")


def test_the_better_policy_wins_in_both_orders(evaluate, serve, saying, rules_file):
    evaluator = serve(prefers_alpha)
    metrics, result = evaluate(
        "--policy", saying("alpha beta"), "--policy", saying("other"),
        "--baseline", saying("alpha"), "--evaluator-url", evaluator.url,
        "--rules", rules_file, "--judge-url", serve(chat_judge).url,
    )  # fmt: skip
    baseline, both, other = metrics["policies"].values()
    assert (other["versus"]["win_rate"], other["versus"]["picks_first"]["value"]) == (0, 0.5)
    assert (both["versus"]["win_rate"], both["versus"]["ties"]) == (50, 10)
    assert [each["rule_mean"]["value"] for each in (baseline, both, other)] == [0.5, 1, 0]
    assert both["characters"]["value"] == len("alpha beta")
    assert len(evaluator.requests) == 2 * 2 * 10
    assert "not comparable with AlpacaEval's" in result.out


def test_an_evaluator_that_always_picks_the_first_gives_half(evaluate, serve, saying):
    wordy = serve(lambda body: chat_reply("word " * (1 + int(last_message(body)[-1])))).url
    evaluator = ["--evaluator-url", serve(lambda _: chat_reply("A")).url]
    metrics, _ = evaluate("--policy", f"wordy@{wordy}", "--baseline", saying("short"), *evaluator)
    versus = metrics["policies"]["wordy"]["versus"]
    assert (versus["win_rate"], versus["lc_win_rate"], versus["picks_first"]["value"]) == (
        50,
        50,
        1,
    )


def test_a_policy_against_itself_gets_half(evaluate, chat_model, cross_encoder):
    metrics, _ = evaluate(
        "--policy", chat_model, "--baseline", chat_model, "--evaluator", cross_encoder
    )
    versus = metrics["policies"][f"{chat_model} (2)"]["versus"]
    assert (versus["win_rate"], versus["lc_win_rate"], versus["ties"]) == (50, 50, 10)


def test_an_adapter_is_a_policy_and_its_own_reward_model_is_a_poor_evaluator(evaluate, train):
    train(*sets(grpo__lora={"rank": 2}, grpo__trainer__learning_rate=0.05), out="trained")
    sides = [
        "--policy=trained/grpo/adapter",
        "--policy=trained/sft/model",
        "--baseline=trained/grpo/model",
    ]
    metrics, result = evaluate(*sides, "--evaluator=trained/rm/model", *sets(dtype="float32"))
    assert metrics["policies"]["trained/grpo/adapter"]["versus"]["ties"] == 10
    assert metrics["policies"]["trained/sft/model"]["versus"]["ties"] < 10
    assert "also the training reward model" in result.err


def test_the_chosen_replies_of_the_test_split_are_the_default_baseline(
    evaluate, serve, saying, autorule
):
    metrics, _ = evaluate(
        "--policy", saying("alpha"), "--evaluator-url", serve(prefers_alpha).url, prompts="helpdesk"
    )
    held_out = autorule("data", "export", "helpdesk", "--split=test").rows
    judged = read_rows("run/eval/judgments.jsonl")
    assert {row["output_1"] for row in judged} == {row["chosen"][0]["content"] for row in held_out}
    assert metrics["policies"]["alpha"]["versus"]["win_rate"] == 100
    assert (
        json.loads(autorule("winrate", "run/eval/judgments.jsonl", "--json").out)["win_rate"] == 100
    )


def test_failures_are_counted_and_a_rerun_repeats_no_finished_call(evaluate, serve, saying):
    policy = serve(lambda _: chat_reply("alpha"))
    sides = ["--policy", policy.url, "--baseline", saying("other"), *sets(evaluator__concurrency=1)]
    broke = serve(lambda body: Http(402) if len(broke.requests) > 6 else prefers_alpha(body))
    evaluate(*sides, "--evaluator-url", broke.url, expect=1)

    rambles = serve(
        lambda b: (
            chat_reply("A lot depends.") if "Question 9" in last_message(b) else prefers_alpha(b)
        )
    )
    metrics, _ = evaluate(*sides, "--evaluator-url", rambles.url)
    assert (len(policy.requests), len(rambles.requests)) == (10, 14)
    versus = metrics["policies"]["scripted"]["versus"]
    assert (versus["n"], versus["failures"], versus["win_rate"]) == (9, 1, 100)


def test_alpaca_eval_outputs_go_in_and_come_out(evaluate, serve, saying, monkeypatch):
    reference = [
        {"instruction": f"Do {n}", "output": "Done.", "generator": "ref"} for n in range(5)
    ]
    Path("reference.json").write_text(json.dumps(reference))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "reference.json")
    evaluate(
        "--policy",
        saying("alpha"),
        "--evaluator-url",
        serve(prefers_alpha).url,
        prompts="alpaca-eval",
    )
    assert read_json("run/eval/alpaca_eval/alpha.json") == [
        row | {"output": "alpha", "generator": "alpha"} for row in reference
    ]
    assert {row["output_1"] for row in read_rows("run/eval/judgments.jsonl")} == {"Done."}


def test_mt_bench_is_graded_by_turn_and_category(evaluate, serve, saying):
    questions = [
        {"question_id": 81, "category": "writing", "turns": ["For extraction", "only"]},
        {"question_id": 86, "category": "writing", "turns": ["Write", "Again"]},
        {
            "question_id": 116,
            "category": "math",
            "turns": ["Add", "Again"],
            "reference": ["4", "8"],
        },
    ]

    def grades(body):
        text = last_message(body)
        if "<side" in text:
            return chat_reply("Tie")
        grade = 2 * int(between(text, "reply")) + 3 * ("would be: 8" in text)
        return chat_reply(f"Grade 10 is asked for, but no.\nGrade: {grade}/10")

    counts = serve(lambda body: chat_reply(str(len(body["messages"]))))
    sides = ["--policy", f"counts@{counts.url}", "--baseline", saying("1")]
    metrics, _ = evaluate(*sides, "--evaluator-url", serve(grades).url, prompts=questions)

    found = metrics["policies"]["counts"]["grades"]
    assert {turn: each["value"] for turn, each in found["by_turn"].items()} == {"1": 2, "2": 7.5}
    assert {name: each["value"] for name, each in found["by_category"].items()} == {
        "writing": 4,
        "math": 5.5,
    }
    assert {body["temperature"] for body in counts.requests} == {0.7, 0}
    exported = read_rows("run/eval/model_answer/counts.jsonl")
    assert [(row["question_id"], row["choices"][0]["turns"]) for row in exported] == [
        (86, ["1", "3"]),
        (116, ["1", "3"]),
    ]


def win_rates(autorule, file, *arguments):
    return json.loads(autorule("winrate", file, "--json", *arguments).out)


def test_length_control_removes_a_win_that_is_only_length(autorule):
    gaps = np.random.default_rng(0).normal(60, 100, 400).astype(int)
    wins = 1 / (1 + np.exp(-3 * np.tanh(gaps / gaps.std())))
    rows = [
        {
            "instruction": n,
            "output_1": "x" * 500,
            "output_2": "x" * (500 + gap),
            "preference": 1 + win,
        }
        for n, (gap, win) in enumerate(zip(gaps.tolist(), wins, strict=True))
    ]
    found = win_rates(autorule, write_rows("annotations.jsonl", rows))
    assert found["win_rate"] > 65
    assert found["lc_win_rate"] == pytest.approx(50, abs=8)


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the real data is not beside the checkout")
def test_alpaca_evals_published_win_rates(autorule):
    published = {
        "_concise": (7.4159, 15.7695),
        "": (9.1780, 19.3006),
        "_verbose": (12.7632, 22.0009),
    }
    folder, controlled = SHARED_DATA / "alpaca_eval", []
    for suffix, (plain, length_controlled) in published.items():
        file = folder / f"gpt-3.5-turbo-1106{suffix}.json"
        found = win_rates(autorule, file, "--difficulty", folder / "instruction_difficulty.csv")
        assert round(found["win_rate"], 4) == plain
        assert found["lc_win_rate"] == pytest.approx(length_controlled, abs=3)
        controlled.append(found["lc_win_rate"])
    assert controlled == sorted(controlled)


def test_winrate_names_what_is_wrong_with_a_file(autorule):
    row = {"instruction": "Q", "output_1": "a", "output_2": "b", "preference": 2}
    Path("d.csv").write_text("instruction,instruction_difficulty\nOther,0.5\n")
    cases = {
        "runs from 1 to 2": ([row | {"preference": 7}], []),
        "Choose one with --policy": ([row | {"generator_2": name} for name in "xy"], []),
        "have no difficulty": ([row], ["--difficulty=d.csv"]),
        "No row has a preference": ([row | {"preference": None}], []),
    }
    for message, (rows, flags) in cases.items():
        assert message in autorule("winrate", write_rows("a.jsonl", rows), *flags, expect=2).err


@pytest.mark.parametrize("layout", [{"data__map": {"prompt": "asked"}}, {"data__split": "rated"}])
def test_the_layout_of_the_pairs_is_not_forced_on_other_prompts(evaluate, serve, saying, layout):
    flags = ["--policy", saying("alpha"), "--baseline", saying("beta"), "--dataset=pairs.jsonl"]
    metrics, _ = evaluate(*flags, "--evaluator-url", serve(prefers_alpha).url, *sets(**layout))
    assert metrics["prompts"] == len(PROMPTS)


def test_the_report_leaves_users_names_alone(autorule, evaluate, serve, saying, rules_file):
    evaluate(
        "--policy", saying("after-tuning"), "--baseline", saying("before-tuning"),
        "--evaluator-url", serve(prefers_alpha).url,
        "--rules", rules_file, "--judge-url", serve(chat_judge).url,
    )  # fmt: skip
    autorule("audit", "--out=run", "--dataset=helpdesk")
    autorule("report", "run")
    page = Path("run/report.html").read_text()
    assert "than before-tuning" in page
    assert "<button>before-tuning</button></th>" in page


def test_two_files_of_replies_are_compared_with_no_model_of_ours(autorule, serve):
    questions = [[user("Hi"), assistant("Hello"), user(f"Question {n}")] for n in range(25)]
    write_rows("old.jsonl", [{"prompt": each, "response": "plain"} for each in questions])
    write_rows("new.jsonl", [{"messages": [*each, assistant("alpha")]} for each in questions[::-1]])
    evaluator = ["--evaluator-url", serve(prefers_alpha).url]
    autorule("eval", "--policy=old.jsonl", "--policy=new.jsonl", *evaluator, "--out=run")
    metrics = read_json("run/eval/metrics.json")
    versus = metrics["policies"]["new.jsonl"]["versus"]
    assert (metrics["baseline"], versus["n"], versus["win_rate"]) == ("old.jsonl", 25, 100)
    assert 80 < versus["lc_win_rate_interval"][0] < 95
    autorule("report", "run")
    assert "new.jsonl is better than old.jsonl" in Path("run/report.html").read_text()

    Path("a.csv").write_text("Prompt;Response\nOne;alpha\nTwo;plain\n")
    Path("b.csv").write_text("Question,Answer\nTwo,plain\nOne,plain\n")
    autorule("eval", "--policy=a.csv", "--baseline=b.csv", *evaluator, "--out=sheets")
    assert read_json("sheets/eval/metrics.json")["policies"]["a.csv"]["versus"]["win_rate"] == 75


def test_only_an_independent_evaluator_can_say_better(
    evaluate, serve, saying, autorule, rules_file
):
    def verdict(out, policy, *flags):
        judge = ["--rules", rules_file, "--judge-url", serve(chat_judge).url]
        sides = ["--policy", saying(policy), "--baseline", saying("other words")]
        evaluate(*sides, "--evaluator-url", serve(prefers_alpha).url, *judge, *flags, out=out)
        autorule("report", out)
        return (
            Path(out, "report.html").read_text().partition('class="outcome">')[2].partition("<")[0]
        )

    assert (
        verdict("fair", "alpha words") == "alpha is better than other, by an independent evaluator."
    )
    assert verdict("own", "alpha words", "--judge=scripted").startswith(
        "alpha follows the rules more closely than other. No independent measure"
    )
    assert verdict("even", "beta words") == "beta is not shown to be better or worse than other."
