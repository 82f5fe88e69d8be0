"""The public Python functions, and the shape of the package."""

import ast
import logging
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import planted
import pytest
from conftest import BARE_JUDGE, REPOSITORY, read_json, write_rows
from datasets import Dataset, DatasetDict
from servers import Http, chat_judge, reasoning_teacher

from autorule import (
    AutoRuleError,
    Reward,
    Rule,
    RuleSet,
    UsageError,
    audit_rules,
    extract_rules,
    select_rules,
)
from autorule.core.logs import logger
from autorule.core.run import STAGES, Run
from autorule.pipeline.stages import TABLE

PAIRS = [
    {"prompt": f"Q{n}", "chosen": ["I thank you, alpha", "Sorry, alpha"][n % 2], "rejected": "No"}
    for n in range(200)
]
RULES = ["The reply says alpha.", "The reply says beta."]


@pytest.fixture
def judge(serve):
    return {"judge_url": serve(chat_judge).url, "overrides": BARE_JUDGE}


def left_behind():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    "form", [list, iter, Dataset.from_list, lambda rows: write_rows("p.jsonl", rows)]
)
def test_every_form_of_pairs_gives_the_commands_rules(autorule, serve, form):
    url, pairs = serve(reasoning_teacher).url, form(PAIRS)
    before = left_behind()
    rules = extract_rules(pairs, teacher_url=url, overrides={"extract.pairs": 8})
    assert left_behind() == before
    assert len(rules.rules) == 2

    file = write_rows("pairs.jsonl", PAIRS)
    autorule("extract", "--dataset", file, "--teacher-url", url, "--pairs=8", "--out=run")
    assert rules.rules == RuleSet.load("run/extract/rules.yaml").rules


def test_rules_are_selected_and_audited_with_no_run_directory(judge):
    selected = select_rules(RULES, PAIRS, **judge)
    assert [rule.text for rule in selected.rules] == RULES[:1]
    audit = audit_rules(selected, Dataset.from_list(PAIRS), **judge)
    assert audit.accuracy == audit.accuracies["rules"].value == 1
    assert [(rule.text, rule.agreement.n) for rule in audit.rules] == [(RULES[0], audit.pairs)]
    assert audit.rules[0].probes["echo"].flagged
    assert left_behind() == []


def test_a_dataset_dicts_own_test_split_is_audited_on(judge):
    parts = {"train": Dataset.from_list(PAIRS[:150]), "test": Dataset.from_list(PAIRS[150:])}
    assert audit_rules(RULES, DatasetDict(parts), **judge).pairs == 50


def test_pairs_in_memory_replace_a_configs_own(judge):
    selected = select_rules(RULES, PAIRS, config="quickstart.yaml", **judge)
    assert selected.selection.dataset == "dataset"


def test_with_out_the_commands_go_on_from_there(autorule, judge):
    select_rules(RULES, write_rows("pairs.jsonl", PAIRS), out="run", **judge)
    autorule("audit", "--out=run")
    assert [r["text"] for r in read_json("run/audit/metrics.json")["rules"]] == RULES[:1]


def test_a_failure_keeps_the_calls_that_were_paid_for(serve):
    is_down = True

    def teacher(body):
        refuses = is_down and "<analysis>" in body["messages"][-1]["content"]
        return Http(400) if refuses else reasoning_teacher(body)

    server = serve(teacher)
    settings = {"teacher_url": server.url, "overrides": {"extract.pairs": 8}}
    with pytest.raises(AutoRuleError) as stop:
        extract_rules(PAIRS, **settings)
    is_down = False
    server.requests.clear()
    extract_rules(PAIRS, out=re.search("out='(.*)'", stop.value.__notes__[0])[1], **settings)
    assert server.requests
    assert not any("preferred side" in each["messages"][-1]["content"] for each in server.requests)


@pytest.mark.parametrize(
    ("rules", "pairs", "message"),
    [
        ([], PAIRS, "no rules"),
        (RULES, [], "No row is usable"),
        (RULES, [{"a": 1}], "row 1"),
        ("absent", PAIRS, "No rule file"),
    ],
)
def test_bad_input_is_a_usage_error(judge, rules, pairs, message):
    with pytest.raises(UsageError, match=message):
        audit_rules(rules, pairs, **judge)
    assert left_behind() == []


def test_a_reward_takes_rules_in_any_form(judge, rules_file):
    for rules in (
        RULES,
        rules_file,
        Path(rules_file),
        RuleSet.load(rules_file),
        [Rule(text=t) for t in RULES],
    ):
        reward = Reward.from_rules(rules, **judge)
        assert reward(["Q", "Q"], ["alpha", "alpha beta"]) == [-2.5, 2.5]


def test_a_reward_model_is_standardised_on_the_pairs_that_are_given(cross_encoder):
    flat = {"reward.alpha": 0, "reward.beta": 0, "data.select_share": 0.49, "dtype": "float32"}
    pairs = [{"prompt": f"Q{n}", "chosen": "a b c", "rejected": "x"} for n in range(40)]
    rules = planted.word_rules("a")
    reward = Reward.from_rules(rules, reward_model=cross_encoder, pairs=pairs, overrides=flat)
    found = reward([row["prompt"] for row in pairs] * 2, ["a b c"] * 40 + ["x"] * 40)
    assert (np.mean(found), np.std(found)) == pytest.approx((0, 1), abs=0.3)


def test_the_length_penalty_applies_where_a_trainer_gives_the_tokens():
    reward = Reward.from_rules(planted.word_rules("a"), overrides={"grpo.length_penalty": 4})
    assert reward(["Q"] * 2, ["a"] * 2, completion_ids=[[0] * 4, [0] * 12]) == [2.5, 1.5]
    with pytest.raises(UsageError, match=r"grpo\.length_penalty"):
        reward(["Q"], ["a"])


def test_tables_for_a_notebook_keep_text_as_text(judge):
    rules = RuleSet(name="<i>", rules=["The reply says <b>no</b> alpha."])
    for table in (rules._repr_html_(), audit_rules(rules, PAIRS, **judge)._repr_html_()):
        assert "says &lt;b&gt;no&lt;/b&gt; alpha.</td>" in table
        assert "<i>" not in table


def test_the_library_logs_and_draws_no_bar_in_a_pipe(judge, monkeypatch, caplog, capsys):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO):
        audit_rules(RULES, PAIRS, **judge)
    assert any("test pairs" in message for message in caplog.messages)
    assert capsys.readouterr() == ("", "")


def test_the_public_names_import_without_torch():
    code = "import sys; from autorule import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_table_of_stages_is_true_of_a_stored_run():
    run = Run(REPOSITORY / "tests/fixtures/format-1/run")
    assert tuple(TABLE) == STAGES
    for name, entry in TABLE.items():
        if entry.is_opt_in:
            continue
        record = run.stage(name).record()
        assert record["settings"].keys() - {"prompts"} <= set(entry.settings)
        assert ("rules" in entry.reads) == ("rules" in record["inputs"])
        assert entry.result(run).exists()


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]}
    nodes = [
        n
        for file in (REPOSITORY / "autorule").rglob("*.py")
        for n in ast.walk(ast.parse(file.read_text()))
    ]
    names = {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    names |= {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    outside = {name.partition(".")[0] for name in names} - sys.stdlib_module_names - {"autorule"}
    owners = packages_distributions()
    assert {owners[name][0].lower().replace("_", "-") for name in outside} <= declared
