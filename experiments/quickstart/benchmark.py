"""From pairs to a policy on planted tasks, with `quickstart.yaml` as it ships.

    python experiments/quickstart/benchmark.py --tasks 0,3,5      # While tuning
    python experiments/quickstart/benchmark.py --tasks 7,8,9,10   # Once, to report

A preference counts only in a reply that answers, ends and does not repeat itself, by string checks
on unseen topics. A task's arms and seeds share its rules, SFT model and reward model.
"""

import argparse
import json
import shutil
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import check
import helpdesk
import numpy as np
import tasks

import autorule
from autorule.cli import show_logs
from autorule.core import stats
from autorule.core.files import write_json, write_jsonl

OUT = Path("runs/planted")
_PLAIN = {"floor": None, "credit_truncated": True, "credit_repeats": True, "relative_length": 0}
ARMS = {
    "ours": {},
    "paper": {"reward": {**_PLAIN, "probabilities": False}},
    "model": {"reward": {**_PLAIN, "alpha": 0}},
}


def measured(model: Path, task: tasks.Task) -> tuple[np.ndarray, list[str]]:
    """Each reply's share of the preferences."""
    questions = helpdesk.questions("test", task.domain)
    replies, shares = check.sample(model, questions), []
    for question, reply in zip(questions, replies, strict=True):
        repeats = any(each.repeated_in(reply.text) for each in task.preferences)
        counts = question.answered_by(reply.text) and not (reply.cut_short or repeats)
        shares.append(counts * np.mean([each.met_by(reply.text) for each in task.preferences]))
    return np.array(shares), [reply.text for reply in replies[::24]]


def train(number: int, arm: str, seed: int) -> dict:
    task, folder = tasks.task(number), OUT / f"task-{number}"
    first, run = folder / "ours-0", folder / f"{arm}-{seed}"
    write_jsonl(folder / "pairs.jsonl", task.pairs)
    autorule.run_pipeline(str(folder / "pairs.jsonl"), out=first)
    if run != first:
        if not run.exists():
            shutil.copytree(
                first, run, ignore=shutil.ignore_patterns("grpo", "eval", "report.html")
            )
        autorule.train_policy(
            stage="grpo", out=run, overrides={**ARMS[arm], "grpo.trainer.seed": seed}
        )
    (before, _), (after, replies) = (
        measured(run / stage / "model", task) for stage in ("sft", "grpo")
    )
    figures = {"sft": before, "grpo": after, "gain": after - before}
    return {
        "task": number, "arm": arm, "seed": seed,
        **{name: asdict(check.estimate(values)) for name, values in figures.items()},
        "preferences": [each.name for each in task.preferences],
        "rules": [rule.text for rule in autorule.RuleSet.load(run / "grpo/rules.yaml").rules],
        "replies": replies,
    }  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", required=True)
    parser.add_argument("--seeds", default="0,1")
    parser.add_argument("--arms", default=",".join(ARMS))
    args = parser.parse_args()
    show_logs()
    gains: dict[str, list[float]] = defaultdict(list)
    for number in map(int, args.tasks.split(",")):
        for arm in args.arms.split(","):
            for seed in map(int, args.seeds.split(",")):
                if not (file := OUT / f"task-{number}-{arm}-{seed}.json").exists():
                    write_json(file, train(number, arm, seed))
                found = json.loads(file.read_text())
                shares = (f"{k} {stats.Estimate(**found[k])}" for k in ("sft", "grpo", "gain"))
                print(f"Task {number}, {arm}, seed {seed}: {', '.join(shares)}", flush=True)
                gains[arm].append(found["gain"]["value"])
    for arm, values in gains.items():
        by_task = np.reshape(values, (-1, len(args.seeds.split(",")))).mean(axis=1)
        print(f"{arm}: a mean gain of {stats.mean(by_task.tolist())}, over {len(by_task)} tasks")


if __name__ == "__main__":
    main()
