"""GRPO under a failing judge, signals and kills."""

import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from conftest import (
    BARE_JUDGE,
    BARE_JUDGE_FLAGS,
    RULES_ALONE,
    read_json,
    read_rows,
    same_weights,
    sets,
)
from servers import Http, between, chat_judge, drop, last_message, likes_e, trickle

from autorule import Reward
from autorule.core.run import Run

STEPS = {"max_steps": 4, "save_steps": 2}
SETTINGS = [*RULES_ALONE, "--judge=scripted", *BARE_JUDGE_FLAGS, *sets(grpo__trainer=STEPS)]
IMPATIENT = sets(judge__retries=0, grpo__outage_seconds=0.1)


def after_step(steps, fault):
    """An ordinary judge until that many steps are logged, and then the fault."""
    log = Path("run/grpo/metrics.jsonl").absolute()
    return lambda body: fault(body) if log.read_text().count("\n") >= steps else likes_e(body)


def logged_steps():
    return [row["step"] for row in read_rows("run/grpo/metrics.jsonl")]


@pytest.fixture
def healthy(train, serve):
    """The flags of a working judge, with an unbroken run's result in `unbroken`."""
    flags = ["--judge-url", serve(likes_e).url, *SETTINGS]
    train(*flags, out="unbroken")
    return flags


def test_passing_faults_change_nothing(train, serve, healthy):
    faults = [trickle, Http(429), Http(500), drop, Http(200, b"garbage")]
    calls = count()
    flaky = serve(lambda body: faults.pop() if next(calls) % 4 == 3 and faults else likes_e(body))
    train("--judge-url", flaky.url, *SETTINGS, *sets(judge__timeout=2))
    assert not faults
    assert same_weights("run/grpo/model", "unbroken/grpo/model")


def test_a_short_outage_is_waited_out(train, serve, healthy):
    calls = count()
    judge = serve(lambda body: Http(503) if 12 <= next(calls) < 30 else likes_e(body))
    result = train("--judge-url", judge.url, *SETTINGS, *sets(judge__retries=0))
    assert "Scoring works again" in result.err
    assert same_weights("run/grpo/model", "unbroken/grpo/model")


@pytest.mark.parametrize(
    ("steps", "fault", "message"),
    [
        (3, Http(503), "down for 0.1 seconds"),
        (2, Http(401), "valid key"),
        (0, drop, "No step was taken"),
    ],
)
def test_a_lasting_outage_saves_and_the_rerun_reaches_the_same_weights(
    train, serve, healthy, steps, fault, message
):
    failing = serve(after_step(steps, lambda _: fault))
    assert message in train("--judge-url", failing.url, *SETTINGS, *IMPATIENT, expect=1).err
    assert logged_steps() == list(range(1, steps + 1))

    assert (f"checkpoint-{steps}" in train(*healthy).err) == bool(steps)
    assert same_weights("run/grpo/model", "unbroken/grpo/model")
    assert logged_steps() == [1, 2, 3, 4]
    assert read_json("run/grpo/stage.json")["counts"]["responses"] == 16


def test_sigterm_saves(train, serve, healthy):
    def terminates(body):
        os.kill(os.getpid(), signal.SIGTERM)
        return likes_e(body)

    result = train("--judge-url", serve(after_step(2, terminates)).url, *SETTINGS, expect=1)
    assert "Stopped by SIGTERM.\nStep 3 is saved" in result.err
    train(*healthy)
    assert same_weights("run/grpo/model", "unbroken/grpo/model")


def test_a_stop_file_saves(train, serve, healthy):
    stop = Path("run/STOP").absolute()
    asking = serve(after_step(2, lambda body: stop.touch() or likes_e(body)))
    assert "STOP.\nStep 3 is saved" in train("--judge-url", asking.url, *SETTINGS, expect=1).err
    train(*healthy)
    assert same_weights("run/grpo/model", "unbroken/grpo/model")


# Dies just as the trainer has written the last of its own files for step 4.
KILLED_WHILE_SAVING = """
import os, signal, transformers
from autorule.cli import main
save = transformers.TrainerState.save_to_json
def save_half(state, path):
    save(state, path)
    if state.global_step == 4:
        os.truncate(path, 20)
        os.kill(os.getpid(), signal.SIGKILL)
transformers.TrainerState.save_to_json = save_half
main()
"""


@pytest.mark.parametrize("while_saving", [False, True])
def test_sigkill_resumes_to_the_same_weights(
    train, serve, healthy, tiny_config, rules_file, while_saving
):
    judge = serve(likes_e if while_saving else after_step(3, lambda _: process.kill()))
    command = ["train", "--config", tiny_config, "--rules", rules_file, "--out=run", *SETTINGS]
    start = ["-c", KILLED_WHILE_SAVING] if while_saving else ["-m", "autorule"]
    process = subprocess.Popen([sys.executable, *start, *command, "--judge-url", judge.url])
    assert process.wait(300) == -signal.SIGKILL

    assert "checkpoint-2" in train(*healthy).err
    assert same_weights("run/grpo/model", "unbroken/grpo/model")


def test_a_kill_after_the_last_checkpoint_costs_no_extra_step(train, monkeypatch):
    train("--stage=sft", out="unbroken")
    with monkeypatch.context() as patch:
        patch.setattr("autorule.core.run.StageFolder.finish", lambda *_: sys.exit(137))
        train("--stage=sft", expect=137)
    assert "checkpoint-2" in train("--stage=sft").err
    assert same_weights("run/sft/model", "unbroken/sft/model")


def test_a_changed_reward_is_refused_unless_accepted(train, serve, cross_encoder):
    train("--judge-url", serve(after_step(2, lambda _: Http(401))).url, *SETTINGS, expect=1)
    again = ["--judge-url", serve(likes_e).url, *SETTINGS]
    Path("other.txt").write_text("The reply says gamma.")
    changes = {
        "reward.alpha: default -> 1.0": sets(reward__alpha=1),
        "models.judge: scripted -> other": ["--judge=other"],
        "inputs.rules": ["--rules=other.txt"],
        "another reward model": ["--reward-model", cross_encoder],
    }
    for named, flags in changes.items():
        refusal = train(*again, *flags, expect=2).err
        assert named in refusal
        assert "--accept-changes" in refusal
    assert "lora" in train(*again, *sets(grpo__lora={}), "--accept-changes", expect=2).err

    train(*again, *sets(reward__alpha=1), "--accept-changes")
    assert read_json("run/grpo/stage.json")["accepted_changes"] == [
        "after checkpoint-2, reward.alpha: default -> 1.0"
    ]


def test_an_unscored_reply_leaves_its_group_of_two_with_nothing_to_learn(train, serve, chat_model):
    seen = {}

    def fails_one_reply_to_each_prompt(body):
        prompt, reply = (between(last_message(body), tag) for tag in ("conversation", "reply"))
        is_first = seen.setdefault(prompt, reply) == reply and "Are you there" not in prompt
        return Http(400) if is_first else likes_e(body)

    judge = serve(fails_one_reply_to_each_prompt)
    result = train("--judge-url", judge.url, *SETTINGS, *sets(grpo__trainer__beta=0))
    assert read_json("run/grpo/stage.json")["counts"]["unscored"] == 8
    assert "8 could not be scored" in result.err
    assert same_weights("run/grpo/model", chat_model)


def test_a_judge_that_fails_every_rollout_but_lives_stops_the_run(train, serve):
    judge = serve(
        lambda body: likes_e(body) if "Are you there" in last_message(body) else Http(400)
    )
    assert "in 3 rollouts in a row" in train("--judge-url", judge.url, *SETTINGS, expect=1).err


@pytest.mark.parametrize(("stored", "expected"), [("", 2 / 3), (", pass_rate: 0.2", 2.2 / 4)])
def test_a_missing_verdict_takes_the_stored_pass_rate(serve, stored, expected):
    Path("r.yaml").write_text(
        f"rules: [Has alpha., Has beta., Has gamma., {{text: Has delta.{stored}}}]"
    )
    judge = serve(lambda body: Http(400) if "Has delta" in last_message(body) else chat_judge(body))
    reward = Reward.from_config(overrides={"rules": "r.yaml", "judge.url": judge.url} | BARE_JUDGE)
    logged = {}
    (value,) = reward(prompts=["Q"], completions=["alpha beta"], log_metric=logged.__setitem__)
    assert value == pytest.approx(10 * expected - 7.5)
    assert (logged["reward/patched"], logged["reward/unscored"]) == (1, 0)


def test_in_an_outage_the_rest_of_a_batch_fails_at_once(serve, rules_file):
    judge = serve(lambda _: Http(503))
    settings = {"rules": rules_file, "judge.url": judge.url, "judge.retries": 0} | BARE_JUDGE
    rows = Reward.from_config(overrides=settings).score(["Q"] * 250, [f"A{n}" for n in range(250)])
    assert {row["score"] for row in rows} == {None}
    assert len(judge.requests) < 100


def test_a_dead_hosts_lock_is_taken_over_and_a_live_ones_is_not(train, monkeypatch):
    monkeypatch.setattr("autorule.core.run._PATIENCE_SECONDS", 3)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "node7")
        (held := Run("run").locked()).__enter__()
    assert "on node7" in train("--stage=sft", expect=2).err
    held.__exit__(None, None, None)

    Path("run/.alive-node7").touch()
    assert "Checking that it has stopped" in train("--stage=sft").err
