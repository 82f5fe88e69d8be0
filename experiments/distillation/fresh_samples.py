"""Does a run's distilled judge give its teacher's verdicts on fresh samples of the policy?"""

import argparse
import sys
from pathlib import Path

import numpy as np

from autorule import RuleSet
from autorule.core.chat import Response
from autorule.core.config import JudgeConfig
from autorule.core.models import Pretrained
from autorule.core.run import Run
from autorule.core.stats import over_prompts
from autorule.judge import load_judge
from autorule.judge.agreement import prompts_of
from autorule.llm import Sampling, load_model
from autorule.pipeline.settings import load_config

sys.path.append(str(Path(__file__).parent.parent / "quickstart"))
from helpdesk import questions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Run)
    parser.add_argument("--samples", type=int, default=2, help="for each question")
    args = parser.parse_args()

    config = load_config(args.run.config, {})
    rules, trainer = RuleSet.load(config.rules).rules, config.grpo.trainer
    prompts = [({"role": "user", "content": q.text},) for q in questions("test")] * args.samples
    policy = load_model(Pretrained(str(args.run.stage("sft").model)), config.hardware, "policy", 32)
    sampling = Sampling(trainer["max_completion_length"], trainer["temperature"], config.seed + 1)
    responses = [
        Response(prompts[at], each.text) for at, each in policy.generate(prompts, sampling)
    ]

    judges = (config.judge, JudgeConfig(model=str(args.run.stage("distill").model)))
    real, small = (
        load_judge(each, config.hardware, rules).judge(responses, rules).passed for each in judges
    )
    same, groups = 1 - abs(real - small), prompts_of(responses)
    for rule, column, passed in zip(rules, same.T, real.T, strict=True):
        print(
            f"{rule.id}: {over_prompts(column, groups)}; the teacher passes {np.mean(passed):.0%}"
        )
    total = over_prompts(same.ravel(), groups.repeat(len(rules)))
    print(f"All rules, on {len(responses)} replies to {len(set(groups))} prompts: {total!r}")


if __name__ == "__main__":
    main()
