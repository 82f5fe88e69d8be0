"""Audit extracted rules and the general ones on real preference data. See docs/audit.md."""

import argparse
import subprocess
import sys
from pathlib import Path

from autorule.core.files import read_json, write_atomic
from autorule.core.stats import Estimate

HERE = Path(__file__).parent
DATA_SETS = {
    "UltraFeedback": "ultrafeedback/train.jsonl",
    "hh-rlhf": "hh_helpful/pairs.jsonl",
    "LLMBar, natural": "llmbar/natural.json",
    "LLMBar, adversarial": "llmbar/adversarial_*.json",
}


def audit(args: argparse.Namespace, rules: str, source: str, out: Path) -> dict:
    command = ["audit", "--rules", rules, "--dataset", args.data / source, "--out", out]
    command += ["--judge", args.judge] if args.judge else []
    command += ["--judge-url", args.judge_url] if args.judge_url else []
    # Each data set's test split, filled up from its other splits to --pairs.
    settings = {"audit.split": "all", "audit.probe_prompts": 0, "data.max_test": args.pairs}
    command += [f"--set={key}={value}" for key, value in settings.items()]
    subprocess.run([sys.executable, "-m", "autorule", *command], stdout=sys.stderr, check=True)
    return read_json(out / "audit/metrics.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"Holds {[*DATA_SETS.values()]}")
    parser.add_argument("--rules", default=str(HERE / "ultrafeedback.yaml"), help="Extracted ones")
    parser.add_argument("--judge")
    parser.add_argument("--judge-url")
    parser.add_argument("--pairs", type=int, default=2000, help="At most, from each data set")
    parser.add_argument("--out", type=Path, default=Path("runs/rule_quality"))
    args = parser.parse_args()

    lines = [
        "| Data | Rules | Pairs | Mean agreement | Pair accuracy | The longer reply |",
        "|---" * 6 + "|",
    ]
    for number, (name, source) in enumerate(DATA_SETS.items()):
        for label, rules in {"UltraFeedback's": args.rules, "General": "general"}.items():
            found = audit(args, rules, source, args.out / f"{number}-{Path(rules).stem}")
            figures = [found["mean_agreement"], *map(found["accuracies"].get, ("rules", "longer"))]
            cells = [str(Estimate(**each)) if each else "none" for each in figures]
            lines.append(f"| {name} | {label} | {found['pairs']} | {' | '.join(cells)} |")
    write_atomic(args.out / "results.md", "\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
