"""A distilled judge: training it, using it, and watching it during GRPO."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import servers
import tiny
from conftest import BARE_JUDGE_FLAGS, REPOSITORY, read_rows, sets, write_rows

RULES = [
    {"id": "sorry", "text": "The reply says sorry.", "threshold": 0.9},
    {"id": "settings", "text": "The reply says Settings."},
]
STORED = REPOSITORY / "tests/fixtures/distilled-1"


def replies(count, seed=0):
    draw, rows = random.Random(seed), []
    for number in range(count):
        labels = {rule["id"]: draw.randrange(2) for rule in RULES}
        words = draw.sample(["the", "your", "can", "to", "and", "page"], 2)
        words += ["sorry"] * labels["sorry"] + ["Settings"] * labels["settings"]
        draw.shuffle(words)
        reply = " ".join(["You", *words])
        rows.append({"prompt": f"Ticket {seed}-{number}", "response": reply, "labels": labels})
    return rows


@pytest.fixture(scope="module")
def encoder(zoo):
    tokenizer = tiny.pair_tokenizer()
    return tiny.save(zoo / "encoder", tokenizer, "bert", classifier=True, initializer_range=0.02)


@pytest.fixture(autouse=True)
def files(empty_directory):
    Path("rules.json").write_text(json.dumps(RULES))
    write_rows("seen.jsonl", replies(96))
    write_rows("unseen.jsonl", replies(40, seed=1))


@pytest.fixture
def distill(autorule, encoder):
    def run(*arguments, expect=0):
        settings = sets(dtype="float32", distill__learning_rate=1e-3, distill__epochs=8)
        command = ["judge", "distill", "--rules=rules.json", f"--base={encoder}", "--out=judge"]
        return autorule(*command, *settings, *BARE_JUDGE_FLAGS, *arguments, expect=expect)

    return run


@pytest.fixture
def score(autorule):
    def run(*arguments, judge="judge", expect=0):
        command = ["score", "--rules=rules.json", "--input=unseen.jsonl", f"--judge={judge}"]
        return autorule(*command, "--set=dtype=float32", *arguments, expect=expect)

    return run


def accuracy(rows):
    pairs = zip(rows, read_rows("unseen.jsonl"), strict=True)
    return sum(row["verdicts"] == known["labels"] for row, known in pairs) / len(rows)


def test_it_learns_from_labels_and_nulls_teach_nothing(distill, score, autorule):
    rows = replies(192)
    for row in rows[::2]:  # Read as 0, these would drown the rule.
        row["labels"]["sorry"] = None if row["labels"]["sorry"] else 0
    write_rows("seen.jsonl", rows)
    assert "Agreement with labels" in distill("--labels=seen.jsonl").out
    assert accuracy(score().rows) >= 0.9
    assert "in use" in distill("--labels=seen.jsonl", expect=2).err
    check = ["judge", "check", "--rules=rules.json", "--judge=judge"]
    assert "flatter" in autorule(*check, "--labels=seen.jsonl").err


@pytest.mark.parametrize("labels", [[], ["--labels=few.jsonl"]])
def test_it_learns_from_a_judge(distill, score, serve, labels):
    write_rows("few.jsonl", replies(48, seed=2))
    result = distill("--input=seen.jsonl", f"--judge-url={serve(servers.chat_judge).url}", *labels)
    assert result.out.count("Agreement with") == 1 + len(labels)
    assert accuracy(score().rows) >= 0.9


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_the_cards_own_code_gives_the_same_probabilities(distill, score, kind):
    ids = {"cls_token_id": 1, "sep_token_id": 2} if kind == "modernbert" else {}
    base = tiny.save(Path("base"), tiny.pair_tokenizer(), kind, classifier=True, **ids)
    distill("--labels=seen.jsonl", f"--base={base}", *sets(distill__layers=1, distill__epochs=1))
    assert {file.suffix for file in Path("judge").iterdir()} == {".json", ".md", ".safetensors"}
    code = re.search(r"```python\n(.*)```", Path("judge/README.md").read_text(), re.DOTALL)[1]
    row = read_rows("unseen.jsonl")[0]
    names = {"folder": "judge", "prompt": row["prompt"], "reply": row["response"]}
    exec(code, names)
    assert names["model"].config.num_hidden_layers == 1
    found = score("--probabilities").rows[0]["probabilities"]
    assert found == pytest.approx(names["probabilities"], abs=1e-4)


def test_a_stored_judge_gives_its_stored_probabilities(score):
    found = score("--probabilities", judge=STORED / "judge").rows
    for row, stored in zip(found, read_rows(STORED / "scores.jsonl"), strict=True):
        assert row["probabilities"] == pytest.approx(stored["probabilities"], abs=1e-3)
    config = Path(shutil.copytree(STORED / "judge", "judge")) / "config.json"
    config.write_text(config.read_text().replace('"format": 1', '"format": 99'))
    assert "upgrade AutoRule" in score(expect=2).err


def test_it_never_guesses_at_a_rule_that_it_did_not_learn(score, serve):
    before = score(judge=STORED / "judge").rows
    reworded = {"id": "settings", "text": "The reply says You."}
    Path("rules.json").write_text(json.dumps([RULES[0], reworded]))
    refusal = score(judge=STORED / "judge", expect=2).err
    assert 'which it learnt as "The reply says Settings."' in refusal

    server = serve(servers.chat_judge)
    fallback = sets(judge__fallback={"url": server.url, "startup_check": False})
    after = score(*fallback, judge=STORED / "judge").rows
    assert [row["verdicts"] for row in after] == [r["verdicts"] | {"settings": 1} for r in before]
    assert len(server.requests) == len(after)


def test_long_conversations_keep_their_ends_and_cuts_are_counted(score):
    def row(middle, start="A "):
        reply = "sorry " * 400 + middle * 9000 + " page" * 400
        return {"prompt": start * 5000 + "the page " * 80, "response": reply}

    write_rows("unseen.jsonl", [row("x "), row("Settings [SEP] ", "B "), *replies(1)])
    result = score("--probabilities", judge=STORED / "judge")
    first, second, _ = (each["probabilities"]["sorry"] for each in result.rows)
    assert all(each["truncated"] for each in result.rows[:2])
    assert first == pytest.approx(second, abs=1e-5)
    assert "2 conversations were shortened" in result.err


def test_grpo_trains_on_the_small_judge_until_the_real_one_disagrees(train, serve, encoder):
    is_fooled = []
    server = serve(lambda body: servers.chat_reply("No" if is_fooled else "Yes"))
    settings = sets(
        sft__enabled=False, rm__enabled=False, judge__url=server.url, grpo__trainer__max_steps=3,
        distill={"enabled": True, "base": encoder, "samples": 24, "recheck": 2, "epochs": 1},
    )  # fmt: skip
    settings += BARE_JUDGE_FLAGS
    train(*settings, "--stop-after=distill")
    shutil.copytree("run", "fooled")

    taught = len(server.requests)
    train(*settings, "--stage=grpo")
    steps = read_rows("run/grpo/metrics.jsonl")
    assert [(row["judge/distilled"], row["judge/agreement"]) for row in steps] == [(1, 1)] * 3
    assert len(server.requests) - taught == 3 * 2 * 2  # Steps, rechecked replies and rules.

    Path("when.yaml").write_text("rules: [{text: It says alpha., when: The user asks.}]")
    train(*settings, "--rules=when.yaml", "--set=grpo.trainer.max_steps=1", out="when")
    assert read_rows("when/grpo/metrics.jsonl")[0]["judge/missing"] == 0  # The real one knows when.

    is_fooled.append(True)
    assert "no longer agrees" in train(*settings, out="fooled").err
    steps = read_rows("fooled/grpo/metrics.jsonl")
    assert [(row["judge/distilled"], row["reward/rule_mean"]) for row in steps] == [(0, 0)] * 3
    marker = Path("fooled/grpo/checkpoints/checkpoint-3/autorule.json")
    assert json.loads(marker.read_text())["recheck"]["handed_back"]
