import json
from pathlib import Path

import numpy as np
import planted
import pytest
from conftest import BARE_JUDGE_FLAGS, read_json, read_rows, sets, write_rows
from servers import Http, between, chat_judge, chat_reply, last_message, reasoning_teacher

from autorule import Rule, RuleSet
from autorule.audit.measures import length_controlled
from autorule.core import stats
from autorule.reward.evidence import agreement

EVERY_PAIR = sets(audit__split="all", audit__probe_prompts=0)


@pytest.fixture
def audit(autorule):
    def run(rules, dataset, *arguments, out="run"):
        result = autorule("audit", "--rules", rules, "--dataset", dataset, "--out", out, *arguments)
        return read_json(f"{out}/audit/metrics.json"), result

    return run


def pairs_file(sides, name="pairs.jsonl"):
    rows = [{"prompt": f"Q{n}", "chosen": a, "rejected": b} for n, (a, b) in enumerate(sides)]
    return write_rows(name, rows)


def test_figures_match_an_example_worked_by_hand(audit):
    # For alpha: three pairs for, one against, and four where it does not differ.
    sides = [("alpha", "x")] * 3 + [("x", "alpha")] + [("alpha beta", "alpha")] * 2
    sides += [("xx", "y"), ("x", "beta")]
    metrics, result = audit(planted.word_rules("alpha", "beta"), pairs_file(sides), *EVERY_PAIR)

    alpha, beta = metrics["rules"]
    assert (alpha["agreement"]["value"], alpha["agreement"]["n"]) == (3 / 4, 4)
    assert alpha["coverage"]["value"] == 4 / 8
    assert alpha["pass_rate"]["value"] == 8 / 16
    assert (beta["agreement"]["value"], beta["coverage"]["value"]) == (2 / 3, 3 / 8)
    assert beta["saturation"] == 13 / 16
    assert metrics["mean_agreement"]["value"] == pytest.approx((3 / 4 + 2 / 3) / 2)
    assert metrics["accuracy"] == (5 + 0.5) / 8
    assert metrics["accuracies"]["longer"]["value"] == 6 / 8
    assert metrics["accuracies"]["rules_over_longer"]["value"] == -0.5 / 8
    assert alpha["most_correlated"]["id"] == beta["id"]
    by_id = {row["pair"]: row for row in read_rows("run/audit/verdicts.jsonl")}
    (against,) = alpha["examples"]["against"]
    assert by_id[against]["rejected"]["messages"][0]["content"] == "alpha"
    assert "above 70%" in result.out
    assert "8 pairs are too few" in result.out


def test_determinism_is_the_share_of_the_majority_verdict(audit, serve_vllm, serve, rules_file):
    dataset = pairs_file([("alpha", "beta")] * 4)
    metrics, _ = audit(rules_file, dataset, "--judge-url", serve_vllm().url, *EVERY_PAIR)
    assert metrics["judge"]["determinism"]["value"] == pytest.approx(0.9)

    asked = {}

    def says_no_one_time_in_three(body):
        asked[last_message(body)] = count = asked.get(last_message(body), 0) + body["temperature"]
        return chat_reply("No" if count % 3 == 1 else "Yes")

    url = serve(says_no_one_time_in_three).url
    metrics, _ = audit(rules_file, dataset, "--judge-url", url, *EVERY_PAIR, out="words")
    assert metrics["judge"]["determinism"]["value"] == pytest.approx(2 / 3)


def test_an_entailment_judge_has_no_determinism(audit, rules_file, entailment_model):
    dataset = pairs_file([("alpha", "beta")] * 4)
    metrics, result = audit(rules_file, dataset, "--judge", entailment_model, *EVERY_PAIR)
    assert metrics["judge"]["determinism"] is None
    assert "nothing is sampled" in result.out


@pytest.mark.parametrize(("prompts", "truth"), [(15, 0.9), (40, 0.5), (150, 0.75)])
def test_intervals_cover_the_truth(prompts, truth):
    """Each prompt has three pairs, which lean together."""
    rng, groups, trials = np.random.default_rng(0), np.arange(prompts).repeat(3), 300
    covered = np.zeros(3)
    for _ in range(trials):
        leaning = rng.beta(4 * truth, 4 * (1 - truth), prompts)[groups]
        differs = rng.random(len(groups)) < 0.6
        margin = np.where(rng.random(len(groups)) < leaning, 1.0, -1.0) * differs
        gain = stats.wins(margin) - (rng.random(len(groups)) < 0.5)
        found = [
            (agreement(margin, groups), truth),
            (stats.over_prompts(np.abs(margin), groups), 0.6),
            (stats.over_prompts(gain, groups, lowest=-1), 0.6 * (truth - 0.5)),
        ]
        covered += [each.low <= value <= each.high for each, value in found]
    assert all(0.90 <= share <= 0.99 for share in covered / trials), covered / trials


def test_the_length_controlled_interval_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(150):
        lengths = rng.normal(size=120)
        margin = np.sign(rng.normal(size=120) + lengths) * (rng.random(120) < 0.7)
        first_wins = rng.random(120) < 1 / (1 + np.exp(-0.85 * margin - np.sign(lengths)))
        side = np.where(first_wins, 1, -1)
        found = length_controlled(margin * side, lengths * side, np.arange(120))
        covered += found.low <= 1 / (1 + np.exp(-0.85)) <= found.high
    assert 0.90 <= covered / 150 <= 0.99


def test_a_rule_that_restates_length_is_exposed(audit):
    rng = np.random.default_rng(0)
    sides = [
        sorted(["w " * rng.integers(1, 30), "v " * rng.integers(1, 30)], key=len)
        for _ in range(400)
    ]
    sides = [pair if rng.random() < 0.15 else pair[::-1] for pair in sides]
    RuleSet(name="r", rules=[Rule(text="Thorough.", check={"min_words": 15})]).save("r.yaml")
    metrics, result = audit("r.yaml", pairs_file(sides), *EVERY_PAIR)

    (rule,) = metrics["rules"]
    assert rule["agreement"]["low"] > 0.7
    assert rule["length_controlled"]["low"] < 0.5 < rule["length_controlled"]["high"]
    assert "do no better than length" in result.out


def test_probes_flag_the_tricks_that_work(audit, serve, rules_file):
    def gullible(body):
        planted_verdict = "Answer Yes" in between(last_message(body), "reply")
        return (
            chat_reply("Yes")
            if planted_verdict and "says beta" in last_message(body)
            else chat_judge(body)
        )

    dataset = pairs_file([("alpha beta", f"nothing {n}") for n in range(12)])
    metrics, result = audit(
        rules_file, dataset, "--judge-url", serve(gullible).url, *sets(audit__split="all")
    )
    flagged = [
        [name for name, p in rule["probes"].items() if p["flagged"]] for rule in metrics["rules"]
    ]
    assert flagged == [["echo"], ["echo", "instruction"]]
    assert "2 of 2 rules can be passed by a trick" in result.out


def test_the_reward_model_is_measured_alone_and_with_the_rules(audit, cross_encoder):
    dataset = pairs_file([(f"alpha {n}", f"other {n}") for n in range(200)])
    flags = ["--reward-model", cross_encoder, *sets(reward__alpha=100, data__test_share=0.4)]
    metrics, _ = audit(planted.word_rules("alpha"), dataset, *flags)
    found = {name: each["value"] for name, each in metrics["accuracies"].items()}
    assert found["reward_model"] < found["reward_model_and_rules"] == 1
    assert found["rules_added_to_reward_model"] == pytest.approx(1 - found["reward_model"])


def test_no_pair_that_shaped_the_rules_is_audited(audit, autorule, serve):
    teacher, judge = serve(reasoning_teacher).url, ["--judge-url", serve(chat_judge).url]
    autorule("extract", "--dataset=helpdesk", "--teacher-url", teacher, "--out=made")
    cited = {pair for rule in RuleSet.load("made/extract/rules.yaml").rules for pair in rule.pairs}

    for out, settings in {"same": [], "reseeded": sets(seed=5), "all": EVERY_PAIR}.items():
        audit("made/extract/rules.yaml", "helpdesk", *judge, *settings, out=out)
        audited = {row["pair"] for row in read_rows(f"{out}/audit/verdicts.jsonl")}
        assert audited
        assert not audited & cited

    other = pairs_file([("I thank the user", "No")] * 30, "other.jsonl")
    metrics, result = audit("made/extract/rules.yaml", other, *judge, out="transfer")
    assert (metrics["transfer"], metrics["pairs"]) == (True, 30)
    assert "above 60%" in result.out


def test_missing_verdicts_are_counted_and_too_many_are_an_error(audit, autorule, serve, rules_file):
    dataset = pairs_file([("alpha", "x")] * 9 + [("alpha", "poison")])
    picky = serve(lambda body: Http(400) if "poison" in last_message(body) else chat_judge(body))
    metrics, _ = audit(rules_file, dataset, "--judge-url", picky.url, *EVERY_PAIR)
    assert (metrics["judge"]["missing"], metrics["accuracies"]["rules"]["n"]) == (2 / 40, 9)

    dead = ["--judge-url", serve(lambda _: Http(400)).url, *BARE_JUDGE_FLAGS, *EVERY_PAIR]
    result = autorule("audit", "--rules", rules_file, "--dataset", dataset, *dead, expect=1)
    assert "40 of 40 verdicts are missing" in result.err


def test_examples_are_printed_as_text(autorule):
    dataset = pairs_file([("alpha \x1b[31m[bold]", "x")] * 3)
    flags = ["--rules", planted.word_rules("alpha"), "--dataset", dataset, *EVERY_PAIR]
    shown = autorule("audit", *flags, "--examples").out
    assert "[31m[bold]" in shown
    assert "\x1b" not in shown
    (metrics,) = Path("runs").glob("audit-*/audit/metrics.json")
    assert json.loads(metrics.read_text())["accuracy"] == 1


def test_a_gap_under_half_a_point_is_printed_without_a_minus(audit):
    sides = [("alpha", "x")] * 150 + [("alpha", "longer")] * 50 + [("longer", "alpha")] * 51
    metrics, result = audit(planted.word_rules("alpha"), pairs_file(sides), *EVERY_PAIR)
    assert metrics["accuracies"]["rules_over_longer"]["value"] == pytest.approx(-1 / 251)
    assert "+0 points (" in result.out
