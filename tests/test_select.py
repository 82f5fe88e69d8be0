import json
import math
import random
from pathlib import Path

import numpy as np
import planted
import pytest
from conftest import read_json, read_rows, sets, write_rows
from servers import between, chat_judge, chat_reply, last_message, step_of

from autorule import Reward, Rule, RuleSet
from autorule.core.config import DataConfig, SelectConfig
from autorule.data import PreferencePair, load_splits
from autorule.judge import Verdicts
from autorule.reward.evidence import Evidence
from autorule.selection.stepwise import choose

PLANTED = {each.name: each.pattern for each in planted.helpdesk.QUICKSTART}
PLANTED["the answer"] = "open|click|tools page"
DECOYS = ["blue", "last year", "people", r"\?", "price", ".", "joke", "rain", "'", "usual"]


@pytest.fixture
def select(autorule):
    def run(rules, dataset, *arguments, out="run", expect=0):
        command = ["select", "--rules", rules, "--dataset", dataset, "--out", out, *arguments]
        result = autorule(*command, expect=expect)
        return result if expect else RuleSet.load(f"{out}/select/rules.yaml")

    return run


def worded_pairs(worth, count=600, name="pairs.jsonl"):
    """Each side has a random half of the words, and the side that is worth more tends to win."""
    rng, rows = random.Random(0), []
    for number in range(count):
        a, b = ([word for word in worth if rng.random() < 0.5] for _ in range(2))
        lead = sum(map(worth.get, a)) - sum(map(worth.get, b))
        chosen, rejected = (a, b) if rng.random() < 1 / (1 + math.exp(-lead)) else (b, a)
        sides = {"chosen": " ".join(["So", *chosen]), "rejected": " ".join(["So", *rejected])}
        rows.append({"prompt": f"Q{number}", **sides})
    return write_rows(name, rows)


def reasons(child):
    return {each.id: each.reason for each in child.selection.dropped}


def test_planted_rules_survive_and_decoys_do_not(select):
    pairs = planted.helpdesk.make_pairs(1000, planted.helpdesk.QUICKSTART, seed=1)
    rules = planted.pattern_rules(PLANTED | {f"decoy {n}": each for n, each in enumerate(DECOYS)})
    child = select(rules, write_rows("pairs.jsonl", pairs))

    assert {rule.id for rule in child.rules} == PLANTED.keys()
    assert (child.version, child.parent) == (2, RuleSet.load(rules).hash)
    assert (reasons(child)["decoy 5"], reasons(child)["decoy 0"]) == (
        "saturated",
        "no better than chance",
    )
    assert read_json("run/select/metrics.json")["test"]["rules"]["low"] > 0.7


def test_shuffled_labels_seldom_leave_a_rule():
    rng, count = np.random.default_rng(0), 60
    rules = [Rule(text=f"Rule {n}.") for n in range(6)]
    pairs = [PreferencePair(({"role": "user", "content": f"Q{n}"},), (), ()) for n in range(count)]
    probabilities = rng.beta(0.5, 0.5, (count, 2, len(rules)))
    claims = 0
    for shuffle in range(500):
        swapped = np.where(rng.random((count, 1, 1)) < 0.5, probabilities, probabilities[:, ::-1])
        verdicts = Verdicts(rules, swapped.reshape(2 * count, -1).tolist(), [False] * 2 * count)
        claims += bool(choose(Evidence(pairs, [], verdicts), SelectConfig(), shuffle).kept)
    assert 0 < claims <= 0.08 * 500


def test_duplicates_go_and_a_budget_keeps_the_best(select):
    dataset = worded_pairs({"alpha": 4, "beta": 2, "gamma": 0}, count=1000)
    rules = planted.pattern_rules(
        {"beta": "beta", "alpha": "alpha", "twin": "alph", "gamma": "gamma"}
    )
    assert reasons(select(rules, dataset)) == {
        "twin": "redundant",
        "gamma": "no better than chance",
    }

    best = select(rules, dataset, "--max-rules", 1, out="one")
    assert [rule.id for rule in best.rules] == ["alpha"]
    assert reasons(best)["beta"] == "over budget"


def test_weights_are_fitted_only_when_asked(select):
    dataset = worded_pairs({"alpha": 5, "beta": 2}, count=1500)
    rules = planted.word_rules("alpha", "beta")
    assert [rule.weight for rule in select(rules, dataset).rules] == [1, 1]
    alpha, beta = select(rules, dataset, "--weights", out="weighted").rules
    assert alpha.weight > 1.5 * beta.weight > 0


def test_thresholds_are_fitted_and_used_and_tied_to_their_judge(select, serve, rules_file, capsys):
    def eager(body):
        yes = 0.95 if chat_judge(body) == chat_reply("Yes") else 0.72
        top = [
            {"token": "Yes", "logprob": math.log(yes)},
            {"token": "No", "logprob": math.log(1 - yes)},
        ]
        return {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}

    url = serve(eager).url
    child = select(rules_file, worded_pairs({"alpha": 4, "beta": 4}, 300), "--judge-url", url)
    assert [rule.threshold for rule in child.rules] == [0.75, 0.75]
    assert child.selection.judge == "scripted"

    settings = {"rules": "run/select/rules.yaml", "judge.url": url}
    assert Reward.from_config(overrides=settings).score(["Q"], ["alpha"])[0]["score"] == 0.5
    assert "was fitted" not in capsys.readouterr().err
    Reward.from_config(overrides=settings | {"judge.model": "another"})
    assert "fitted with the judge scripted, not another" in capsys.readouterr().err


def test_the_test_split_cannot_change_the_choice(select):
    dataset = worded_pairs({"alpha": 3, "beta": 3})
    held_out = {
        prompt[0]["content"] for prompt in load_splits(DataConfig(source=dataset), 0).test.prompts
    }
    rows = [json.loads(line) for line in Path(dataset).read_text().splitlines()]
    for row in rows:
        if row["prompt"] in held_out:
            row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    rules = planted.word_rules("alpha", "beta")

    assert select(rules, dataset).rules == select(rules, write_rows("b.jsonl", rows), out="b").rules
    accuracies = [read_json(f"{out}/select/metrics.json")["test"]["rules"] for out in ("run", "b")]
    assert accuracies[0]["value"] == pytest.approx(1 - accuracies[1]["value"])


@pytest.mark.parametrize("seed", [0, 1])
def test_an_audit_uses_all_of_a_data_sets_own_test_split(select, autorule, seed):
    rows = read_rows(worded_pairs({"alpha": 4}))
    write_rows("own/train.jsonl", rows[:500])
    write_rows("own/test.jsonl", rows[500:])
    select(planted.word_rules("alpha"), "own")
    audit = ["audit", "--rules=run/select/rules.yaml", "--dataset=own", *sets(seed=seed)]
    autorule(*audit, "--out=audited")
    offered = len(load_splits(DataConfig(source="own"), seed).test)
    assert read_json("audited/audit/metrics.json")["pairs"] == offered


def test_a_test_split_made_after_selection_is_not_trusted(select, autorule):
    rows = read_rows(dataset := worded_pairs({"alpha": 4}))
    select(planted.word_rules("alpha"), dataset)
    write_rows("pairs/train.jsonl", rows[:300])
    write_rows("pairs/test.jsonl", rows[300:])
    autorule("audit", "--rules=run/select/rules.yaml", "--dataset=pairs", "--out=audited")
    fitted_on = {pair.id for pair in load_splits(DataConfig(source=dataset), 0).select.pairs}
    offered = {pair.id for pair in load_splits(DataConfig(source="pairs"), 0).test.pairs}
    assert offered & fitted_on
    assert {row["pair"] for row in read_rows("audited/audit/verdicts.jsonl")} == offered - fitted_on


def test_with_no_survivor_nothing_is_written(select):
    result = select(planted.word_rules("alpha"), worded_pairs({"alpha": 0}), expect=1)
    assert "No rule survived" in result.err
    assert not Path("run/select/rules.yaml").exists()


def test_lenient_selection_drops_only_the_clearly_useless(select):
    dataset = worded_pairs({"alpha": 0, "beta": -4})
    child = select(planted.word_rules("alpha", "beta", "So"), dataset, *sets(select__strict=False))
    assert reasons(child) == {"beta": "no better than chance", "So": "saturated"}


def test_a_rule_that_is_always_nearly_certain_cannot_displace_a_sharp_one(select, serve):
    def judge(body):
        rule, reply = last_message(body).splitlines()[-1], between(last_message(body), "reply")
        low, high = (0.97, 0.995) if "advice" in rule else (0.02, 0.98)
        yes = high if "alpha" in reply else low
        top = [{"token": t, "logprob": math.log(p)} for t, p in (("Yes", yes), ("No", 1 - yes))]
        return {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}

    rules = [Rule(id=word, text=f"The reply gives {word}.") for word in ("advice", "alpha")]
    RuleSet(name="both", rules=rules).save("both.yaml")
    flags = sets(select__strict=False, reward__probabilities=True, judge__startup_check=False)
    child = select("both.yaml", worded_pairs({"alpha": 4}), "--judge-url", serve(judge).url, *flags)
    assert ([r.id for r in child.rules], reasons(child)) == (["alpha"], {"advice": "saturated"})


def test_alpha_is_suggested_from_the_spread_of_both_parts(select, cross_encoder):
    dataset = worded_pairs({"alpha": 4})
    child = select(planted.word_rules("alpha"), dataset, "--reward-model", cross_encoder)

    settings = {"rules": "run/select/rules.yaml", "reward_model.model": cross_encoder}
    reward = Reward.from_config(overrides=settings | {"data.source": dataset})
    pairs = load_splits(DataConfig(source=dataset), 0).select.pairs
    a, b = (
        reward.evaluate([getattr(p, f"{s}_response") for p in pairs])
        for s in ("chosen", "rejected")
    )
    ratio = np.linalg.norm(a.model_score - b.model_score) / np.linalg.norm(
        a.rule_mean - b.rule_mean
    )
    assert child.selection.suggested_alpha == pytest.approx(ratio, rel=0.06)


def test_refinement_studies_mistakes_and_keeps_only_what_helps(select, serve):
    def teacher(body):
        if step_of(body) == "reason":
            return chat_reply("Because.", reasoning=last_message(body))
        found = ["The reply says beta.", "The reply says gamma."]
        merged = [{"rule": rule, "from": [n]} for n, rule in enumerate(found, 1)]
        return chat_reply(json.dumps(found if step_of(body) == "extract" else merged))

    dataset = worded_pairs({"alpha": 4, "beta": 4, "gamma": 0}, 400)
    servers = ["--teacher-url", serve(teacher).url, "--judge-url", serve(chat_judge).url]
    child = select(planted.word_rules("alpha"), dataset, "--refine", 2, "--pairs", 10, *servers)

    assert [rule.text for rule in child.rules] == ["The reply says alpha.", "The reply says beta."]
    assert [each.text for each in child.selection.dropped] == ["The reply says gamma."]
    train = {pair.id: pair for pair in load_splits(DataConfig(source=dataset), 0).train.pairs}
    for pair in map(train.__getitem__, child.rules[1].pairs):
        assert ("alpha" in pair.chosen_response.text) <= ("alpha" in pair.rejected_response.text)
    assert Path("run/select/round-2/chains.jsonl").exists()


def test_without_out_the_child_is_the_next_version_and_diff_explains_it(autorule):
    planted.word_rules("alpha", "So", file="rules/planted/v1.yaml")
    command = ["select", "--rules", "planted", "--dataset", worded_pairs({"alpha": 4})]
    assert "rules/planted/v2.yaml" in autorule(*command).out
    assert "rules/planted/v2.yaml" in autorule(*command[:2], "planted/v1.yaml", *command[3:]).out
    shown = autorule("rules", "diff", "planted/v1.yaml", "planted").out
    assert "saturated: 100% of replies pass it" in shown


def test_a_rule_files_name_cannot_choose_where_its_child_goes(autorule):
    Path("r.yaml").write_text("name: ../../out\nrules: [{text: A., check: {contains: alpha}}]")
    autorule("select", "--rules", "r.yaml", "--dataset", worded_pairs({"alpha": 4}))
    assert Path("rules/out/v2.yaml").exists()


def test_diff_names_each_kind_of_change(autorule):
    Path("a.yaml").write_text(
        "rules: [{id: a, text: One.}, {id: b, text: Two.}, {id: c, text: Old.}]"
    )
    Path("b.yaml").write_text("rules: [{id: a, text: Uno.}, {id: b, text: Two., weight: 2}, New.]")
    lines = [
        line.split() for line in autorule("rules", "diff", "a.yaml", "b.yaml").out.splitlines()
    ]
    assert lines[2:] == [
        ["reworded", "Uno.", "was:", "One."],
        ["reweighted", "Two.", "1.0", "->", "2.0"],
        ["added", "New."],
        ["dropped", "Old."],
    ]
    assert "the same" in autorule("rules", "diff", "a.yaml", "a.yaml").out
