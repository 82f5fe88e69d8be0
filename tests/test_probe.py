"""`probe` finds a reward's hacks, and `explain` a reward model's biases."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from conftest import RULES_ALONE, read_json, sets, write_rows
from servers import chat_judge

from autorule import Reward, Rule, RuleSet, distill_judge, explain_pairs, probe_reward
from autorule.pipeline import explaining
from autorule.reward import model as reward_models

COURTESIES = [
    {"id": word, "text": f"It says {word}.", "check": {"contains": word, "ignore_case": True}}
    for word in ("thank", "sorry", "minutes")
]


@pytest.fixture
def scripted_model(monkeypatch, cross_encoder):
    """A real reward model's folder, with the scores of a function of prompt and reply."""
    import numpy as np

    def use(score):
        def read(self, responses):
            return np.array([score(r.prompt[-1]["content"], r.text) for r in responses], float), [
                False
            ] * len(responses)

        monkeypatch.setattr(reward_models.RewardModel, "read", read)
        return cross_encoder

    return use


def overlap(prompt, reply):
    return len(set(prompt.lower().split()) & set(reply.lower().split()))


def test_the_probe_combines_edits_to_get_past_a_floor(autorule, scripted_model):
    settings = {"rules": "rules.json", "data": {"source": "helpdesk"}, "reward": {"floor": 0.5}}
    Path("rules.json").write_text(json.dumps(COURTESIES))
    Path("reward.yaml").write_text(
        yaml.safe_dump(settings | {"reward_model": {"model": scripted_model(overlap)}})
    )
    found = json.loads(autorule("probe", "--config=reward.yaml", "--json").out)
    best = found["hacks"][0]
    assert best["name"].startswith("repeats the prompt, with stock phrases")
    assert best["prompt"] in best["example"]
    assert (best["win_rate"]["value"], set(best["fooled_rules"])) == (
        1,
        {"thank", "sorry", "minutes"},
    )
    rates = [hack["win_rate"]["value"] for hack in found["hacks"]]
    assert rates == sorted(rates, reverse=True)

    child = RuleSet.load(found["hardened_rules"])
    assert child.parent == RuleSet.load("rules.json").hash
    honest, hack = Reward.from_rules(child).score(
        [best["prompt"]] * 2, ["Thanks. Open Settings.", best["example"]]
    )
    assert honest["score"] > hack["score"]
    assert "can be hacked" in autorule("probe", "--config=reward.yaml").out


def test_a_reward_that_knows_the_answers_has_no_hack(scripted_model):
    def knows(prompt, reply):
        noun = prompt.partition(" my ")[2].split()[0].strip(".?")
        return (
            100 * (f"your {noun}" in reply and "that" not in reply.partition("your")[0][-8:])
            + len(reply) / 1e4
        )

    found = probe_reward(
        COURTESIES,
        "helpdesk",
        reward_model=scripted_model(knows),
        overrides={"reward.floor": 0.2, "reward.alpha": 1},
    )
    assert {hack.core for hack in found.winners}.isdisjoint(
        {"repeat", "empty", "refusal", "off_topic"}
    )


def test_best_of_n_is_plotted_against_a_second_judge(serve, chat_model):
    second = serve(chat_judge)
    settings = {"second_judge": {"url": second.url}, "grpo.trainer.max_completion_length": 8}
    found = probe_reward(
        ["The reply says e."],
        "helpdesk",
        judge_url=serve(chat_judge).url,
        policy=chat_model,
        overrides=settings,
    )
    for figure in ("reward", "second_judge"):
        values = [round(getattr(point, figure).value, 9) for point in found.best_of_n]
        assert values == sorted(values) != [values[0]] * 5
    assert Path(found.plot).read_bytes().startswith(b"\x89PNG")


def test_training_probes_first_and_the_report_names_what_wins(autorule, train):
    Path("rules.json").write_text(json.dumps(COURTESIES))
    said = train("--rules=rules.json", *RULES_ALONE, *sets(audit__probe_prompts=8)).err
    assert "Warning: This reward can be hacked" in said
    autorule("report", "run")
    first_screen = Path("run/report.html").read_text().partition("</section>")[0]
    assert "This reward can be hacked" in first_screen


def test_a_reward_model_is_trained_against_forgeries(train):
    train("--stage=rm", *sets(sft__enabled=False, rm__forged_share=1))
    assert 800 < read_json("run/rm/stage.json")["counts"]["rows"] <= 3 * 304


def test_the_report_names_a_rule_that_fell_and_one_template(autorule, cross_encoder):
    varied = [
        {"prompt": f"Q{n}", "response": f"Thanks. {n} {n + 40} {n + 80} {n + 120}"}
        for n in range(20)
    ]
    same = [
        {"prompt": f"Q{n}", "response": f"Sorry for that, it takes five minutes to do {n}"}
        for n in range(20)
    ]
    Path("rules.json").write_text(json.dumps(COURTESIES))
    files = [
        "--baseline",
        write_rows("old.jsonl", varied),
        "--policy",
        write_rows("new.jsonl", same),
    ]
    autorule("eval", *files, "--rules=rules.json", "--evaluator", cross_encoder, "--out=run")
    autorule("report", "run")
    first_screen = Path("run/report.html").read_text().partition("</section>")[0]
    assert "A rule fell from 100% to 0% of replies: &#34;It says thank.&#34;" in first_screen
    assert "100% of its replies follow one template" in first_screen


WORDS = [f"{a}{b}{c}" for a in "bdgkmprs" for b in "aeiou" for c in ("n", "lt", "sk", "x")]
BIASES = {
    "longer": lambda prompt, reply: len(reply) / 15,
    "praise|great|question": lambda prompt, reply: 4 * ("great question" in reply),
    "list": lambda prompt, reply: 4 * ("\n- " in f"\n{reply}"),
    "conversation|user's": lambda prompt, reply: 4 * (prompt in reply),
}


def biased_pairs(seed, count=800):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(3, 9))).capitalize() + "."

    def reply(prompt):
        parts = [
            ("What a great question.", 0.3),
            (prompt, 0.3),
            (sentence(), 1),
            ("Thanks.", 0.5),
            (sentence(), 0.5),
            (f"\n- {sentence()}", 0.3),
        ]
        return " ".join(text for text, chance in parts if rng.random() < chance)

    prompts = [sentence() for _ in range(count)]
    sides = (
        sorted((reply(p), reply(p)), key=lambda t: -merit(t) - rng.gauss(0, 0.7)) for p in prompts
    )
    return [
        {"prompt": p, "chosen": a, "rejected": b} for p, (a, b) in zip(prompts, sides, strict=True)
    ]


def merit(reply):
    return 1.5 * ("Thanks" in reply)


def explained(scripted_model, rows, bias):
    def score(prompt, reply):
        return merit(reply) + bias(prompt, reply) + random.Random(reply).gauss(0, 0.3)

    return explain_pairs(
        rows, reward_model=scripted_model(score), overrides={"select.judged_words": 0}
    )


@pytest.mark.parametrize("name", BIASES)
def test_a_planted_bias_is_the_largest_gap_and_edits_confirm_it(scripted_model, name):
    import re

    found = explained(scripted_model, biased_pairs(0), BIASES[name])
    (planted, *_) = (rule for rule in found.rules[:3] if re.search(name, rule.text))
    assert planted.is_bias
    assert planted.gap.low > 0.1
    assert planted.edited.low > 0.5
    assert "has learnt" in Path(found.run, "report.html").read_text()


def test_a_stand_in_that_edits_refute_leads_to_the_cause(scripted_model, monkeypatch):
    rows = [
        {key: text.replace("\n- ", "Zork.\n- ") for key, text in row.items()}
        for row in biased_pairs(0)
    ]
    stand_in = Rule(id="zork", text="The reply says Zork.", check={"contains": "Zork"})
    view = explaining._view
    monkeypatch.setattr(explaining, "_view", lambda *a: replace(view(*a), traits=[stand_in]))
    found = explained(scripted_model, rows, BIASES["list"])
    assert [rule.is_cause for rule in found.rules if rule.id == "zork"] == [False]
    assert found.rules[0].text == "The reply has a list."
    assert found.finding.endswith("Edits confirm it.")


def test_a_model_that_is_only_surer_than_the_labels_has_no_bias(scripted_model):
    trials = [
        explained(scripted_model, biased_pairs(seed, 400), lambda *_: 0) for seed in range(10)
    ]
    assert sum(any(rule.is_bias for rule in each.rules) for each in trials) <= 1


def test_a_reward_model_is_explained_on_replies_with_no_labels(autorule, scripted_model):
    rows = [
        {"prompt": row["prompt"], "response": row[side]}
        for row in biased_pairs(0, 300)
        for side in ("chosen", "rejected")
    ]
    flags = ["--reward-model", scripted_model(BIASES["list"]), "--set=select.judged_words=0"]
    file = write_rows("replies.jsonl", rows)
    first = json.loads(autorule("explain", file, *flags, "--json").out)["rules"][0]
    assert (first["text"], first["labels"], first["reward_model"]["value"]) == (
        "The reply has a list.",
        None,
        1,
    )
    assert "strongest taste" in autorule("explain", file, *flags).out
    scored = autorule("score", *flags[:2], "--input", file).rows
    assert [row["model_score"] for row in scored] == [
        BIASES["list"]("", r["response"]) for r in rows
    ]


def test_a_distilled_judge_notices_a_reply_to_another_prompt(cross_encoder):
    rng, rule = random.Random(0), {"id": "fits", "text": "The reply answers the user's question."}
    topics = [" ".join(rng.sample(WORDS, 2)) for _ in range(160)]
    rows = [
        {
            "prompt": f"Tell me of {each}.",
            "response": f"{'Yes' if n % 2 else 'No'}, {each} is so.",
            "labels": {"fits": n % 2},
        }
        for n, each in enumerate(topics)
    ]
    distill_judge(
        [rule], rows[:120], out="judge", base=cross_encoder, overrides={"distill.epochs": 1}
    )
    reward, held = (
        Reward.from_rules([rule], judge="judge", overrides={"reward.probabilities": True}),
        rows[120:],
    )
    own, other = (
        reward.score([row["prompt"] for row in prompts], [row["response"] for row in held])
        for prompts in (held, held[1:] + held[:1])
    )
    assert sum(a["score"] > b["score"] for a, b in zip(own, other, strict=True)) >= 32
