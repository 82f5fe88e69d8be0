"""How much of people's preferences do rules explain? One table, on held-out groups.

    python experiments/explain/run.py hh_helpful.jsonl headlines.jsonl --arms ours,exact,encoder

Each file's `group` column, if it has one, decides the split. Every arm has the same test pairs.
Results are added to `runs/explain-benchmark/results.json`, so arms can be run one at a time.
"""

import argparse
import json
import random
import resource
import shutil
import time
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np

import autorule
from autorule.cli import show_logs
from autorule.core import stats
from autorule.core.config import Config
from autorule.core.files import read_jsonl, write_jsonl
from autorule.core.schema import QUICK_JUDGE
from autorule.data import load_splits
from autorule.data.pairs import both_sides, group_numbers
from autorule.judge.cache import VerdictCache
from autorule.pipeline.explaining import with_defaults
from autorule.reward.evidence import margins

OUT = Path("runs/explain-benchmark")
TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def explained(config: Config, out: Path, **settings: object) -> dict:
    """With a cache of its own, so that its time and its calls are all its own."""
    start, overrides = time.monotonic(), {"judge.cache_dir": str(out / "cache"), **settings}
    with patch.object(VerdictCache, "read", autospec=True, side_effect=VerdictCache.read) as read:
        found = autorule.explain_pairs(config=config, overrides=overrides, out=out)
    calls = len({key for call in read.call_args_list for key in call.args[1]})
    return {
        "auc": {name: asdict(figure) for name, figure in found.auc.items()},
        "rules": [f"{rule.kind}: {rule.text}" for rule in found.rules],
        "verdicts": calls,
        "minutes": round((time.monotonic() - start) / 60, 1),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1),
    }


def full_grid(config: Config, out: Path) -> dict:
    """Every trait on every pair, with its first wording, and the others for the leaders.

    It starts from the race's cache, so its time means nothing.
    """
    shutil.copytree(out.with_name("ours") / "cache", out / "cache", dirs_exist_ok=True)
    with patch("autorule.selection.racing.ROUNDS", ((1, 1), (1, 1), (1, 0.22))):
        return explained(config, out)


def tenfold(config: Config, out: Path) -> dict:
    """For its time alone. Each copy of a pair has a group of its own, and one word more."""
    rows, copies = list(read_jsonl(Path(str(config.data.source)))), []
    words = sorted({word for row in rows for word in row["chosen"].split() if word.isalpha()})
    for n in range(10):
        for row in rows:
            group = f"{row['group']}-{n}"
            word = random.Random(group).choice(words)
            sides = {side: f"{row[side]} {word}" for side in ("chosen", "rejected")}
            copies.append({"prompt": f"{word} {n}. {row['prompt']}", "group": group, **sides})
    write_jsonl(out / "pairs.jsonl", copies)
    return explained(config.with_values({"data.source": str(out / "pairs.jsonl")}), out / "run")


def paper(config: Config, out: Path) -> dict:
    """The teacher's rules as they come, each a verdict of equal weight."""
    rules = autorule.extract_rules(config=config, teacher=TEACHER, out=out)
    test = load_splits(config.data, config.seed).test.pairs
    scores = autorule.Reward.from_rules(rules, judge=QUICK_JUDGE).evaluate(both_sides(test))
    return {"auc": {"rules": asdict(stats.auc(margins(scores.rule_mean), group_numbers(test)))}}


def encoder(config: Config, out: Path) -> dict:
    """A reward model: two epochs at 6e-5, on the training split."""
    trainer = {"num_train_epochs": 2, "learning_rate": 6e-5, "per_device_train_batch_size": 16}
    settings = {"rm": {"base": ENCODER, "trainer": trainer}, "reward_model.max_tokens": 192}
    autorule.train_policy(stage="rm", config=config, overrides=settings, out=out)
    test = load_splits(config.data, config.seed).test.pairs
    anything = [{"text": "It has text.", "check": {"min_chars": 1}}]
    reward = autorule.Reward.from_rules(anything, config=out / "config.yaml")
    raw = reward.evaluate(both_sides(test)).raw_model_score
    return {"auc": {"model": asdict(stats.auc(margins(np.asarray(raw)), group_numbers(test)))}}


ARMS = {
    "ours": explained,
    "exact": lambda config, out: explained(config, out, **{"select.judged_words": 0}),
    "teacher": lambda config, out: explained(config, out, **{"teacher.model": TEACHER}),
    "grid": full_grid,
    "tenfold": tenfold,
    "paper": paper,
    "encoder": encoder,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--arms", default=",".join(ARMS))
    arguments = parser.parse_args()
    show_logs()
    file = OUT / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    for source in arguments.files:
        with source.open() as lines:
            grouped = {"data.map.group": "group"} if "group" in json.loads(next(lines)) else {}
        config = with_defaults(Config.load(overrides={"data.source": source, **grouped}))
        for arm in arguments.arms.split(","):
            own = results.setdefault(source.stem, {})
            own[arm] = own.get(arm) or ARMS[arm](config, OUT / source.stem / arm)
            file.write_text(json.dumps(results, indent=1) + "\n")
    for name, arms in results.items():
        for arm, found in arms.items():
            figures = (f"{k} {stats.Estimate(**v).as_decimal()}" for k, v in found["auc"].items())
            costs = (f"{k} {found[k]:,}" for k in ("verdicts", "minutes", "peak_gb") if k in found)
            print(f"{name}, {arm}: {'; '.join([*figures, *costs])}")


if __name__ == "__main__":
    main()
