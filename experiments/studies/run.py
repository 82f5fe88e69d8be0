"""Train a study's arms from one SFT and reward model, and write its table and plot.

See docs/training.md. Every step is an `autorule` command, so a rerun skips what is finished.
"""

import argparse
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import results

from autorule import cli
from autorule.core.config import Config
from autorule.core.files import read_text, write_atomic, write_jsonl
from autorule.core.run import Run
from autorule.core.schema import dump_yaml, parse_assignments, parse_yaml

HERE = Path(__file__).parent


def read(name: str) -> dict[str, Any]:
    return parse_yaml(read_text(HERE / name).replace("{here}", str(HERE)), name)


PLAN = read("arms.yaml")


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.plan = args, PLAN["studies"][args.study]
        self.scale = read(f"scales/{args.scale}.yaml")
        settings = self.scale["settings"] | parse_assignments(args.set)
        self.config = Config.load(args.config or self.scale["config"], settings)
        self.shared, self.folder = Run(args.out / "shared"), args.out / args.study
        self.seeds = range(args.seeds or self.scale["seeds"])

    def autorule(self, command: str, out: Path, settings: dict[str, Any], *flags: Any) -> None:
        file = out / f"{command}-settings.yaml"
        write_atomic(file, dump_yaml(self.config.with_values(settings).model_dump(mode="json")))
        arguments = [command, f"--config={file}", f"--out={out}", *map(str, flags)]
        if command == "train" and self.args.launcher:
            subprocess.run(
                [*shlex.split(self.args.launcher), "-m", "autorule", *arguments], check=True
            )
            return
        try:
            with redirect_stdout(sys.stderr):
                cli.main(arguments)
        except SystemExit as stop:
            if stop.code:
                raise

    def prepare(self) -> None:
        if not self.config.rules:
            self.autorule("extract", self.shared.path, {})
        self.autorule("train", self.shared.path, {}, "--stop-after=rm")

    def train(self, arm: str, seed: int) -> None:
        out = self.folder / f"{arm}-{seed}"
        settings = {
            "sft.enabled": False,
            "policy.model": self.shared.stage("sft").model,
            "reward_model.model": self.shared.stage("rm").model,
            "grpo.trainer.seed": seed,  # Not `seed`, which would also move the split.
            **self.plan.get("settings", {}),
            **PLAN["arms"][arm],
        }
        if "rules" not in settings and not self.config.rules:
            source = Run(out) if "extract.source" in settings else self.shared
            if source is not self.shared:
                self.autorule("extract", out, settings)
            settings["rules"] = source.extracted_rules
            if self.config.select.enabled:
                self.autorule("select", out, settings, "--rules", source.extracted_rules)
                settings["rules"] = Run(out).selected_rules
        self.autorule("train", out, settings)

    def evaluate(self) -> None:
        policies = {}
        for arm in self.plan["arms"]:
            for seed in self.seeds:
                grpo = Run(self.folder / f"{arm}-{seed}").stage("grpo")
                saved = grpo.checkpoints.glob("checkpoint-*") if self.plan.get("by_step") else ()
                steps = {int(path.name.rpartition("-")[2]): path for path in saved}
                for step, path in sorted(steps.items()) or [(None, grpo.model)]:
                    policies[str(path)] = results.Label(arm, seed, step)
        settings = {
            "eval.policies": list(policies),
            "eval.baseline": self.shared.stage("sft").model,
        }
        if checks := self.scale["helpdesk_checks"]:
            settings["eval.source"] = prompts = self.folder / "prompts.jsonl"
            write_jsonl(prompts, ({"prompt": text} for text in results.QUESTIONS))
        self.autorule("eval", self.folder, settings)
        print(results.write(Run(self.folder), policies, checks))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=PLAN["studies"])
    parser.add_argument(
        "--scale", default="cpu", choices=[path.stem for path in HERE.glob("scales/*.yaml")]
    )
    parser.add_argument("--config", help="In place of the scale's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int)
    parser.add_argument(
        "--only", nargs="+", metavar="JOB", help="`shared`, or ARM-SEED as in floor-0"
    )
    parser.add_argument("--launcher", help='As in "accelerate launch --config_file FILE"')
    parser.add_argument("--out", type=Path, default=Path("runs/studies"))
    args = parser.parse_args(arguments)

    study = Study(args)
    jobs = {f"{arm}-{seed}": (arm, seed) for seed in study.seeds for arm in study.plan["arms"]}
    if unknown := set(args.only or ()) - {"shared", *jobs}:
        parser.error(f"unknown jobs {sorted(unknown)}; choose from shared, {', '.join(jobs)}")
    if not args.only or "shared" in args.only:
        study.prepare()
    for name, job in jobs.items():
        if not args.only or name in args.only:
            study.train(*job)
    if not args.only:
        study.evaluate()


if __name__ == "__main__":
    main()
