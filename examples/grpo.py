"""From a Dataset of preference pairs to TRL's GRPOTrainer. The defaults suit a laptop.

autorule data export helpdesk > pairs.jsonl
python grpo.py pairs.jsonl
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from autorule import Reward, audit_rules, extract_rules, select_rules

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("pairs", help="JSONL rows of prompt, chosen and rejected")
parser.add_argument("--teacher-url", help="Without it, a teacher runs in this process")
parser.add_argument("--judge-url", help="Without it, a judge runs in this process")
parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=4)
args = parser.parse_args()

pairs = Dataset.from_json(args.pairs)
quick = {"extract.pairs": 24, "audit.probe_prompts": 0}

rules = extract_rules(pairs, teacher_url=args.teacher_url, overrides=quick)
rules = select_rules(rules, pairs, judge_url=args.judge_url)
audit = audit_rules(rules, pairs, judge_url=args.judge_url, overrides=quick)
for rule in audit.rules:
    print(f"{rule.text} Agreement: {rule.agreement}")
print(f"Accuracy on {audit.pairs} held-out pairs: {audit.accuracies['rules']}")
rules.save("rules.yaml")

# Rules alone are easy to hack. For real training, pass reward_model=... and pairs=pairs too.
reward = Reward.from_rules(rules, judge_url=args.judge_url)
on_gpu = torch.cuda.is_available()
settings = GRPOConfig(
    output_dir="policy",
    max_steps=args.steps,
    num_generations=4,
    max_completion_length=32,
    use_cpu=not on_gpu,
    bf16=on_gpu,
    logging_steps=1,
)
trainer = GRPOTrainer(args.policy, reward, settings, pairs.select_columns("prompt"))
trainer.train()
trainer.save_model()
