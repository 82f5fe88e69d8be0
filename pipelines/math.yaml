# GRPO on word problems, with the calculator as a reward beside judged rules. Sized for a CPU:
#   autorule train --config math.yaml
# The calculator checks what a reply states, not whether it solves the problem. For real training,
# add a reward model, and pass your own --dataset, --policy and --judge.
format: 2

rules: math
data:
  source: word-problems

policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
evaluator:
  model: cross-encoder/ms-marco-MiniLM-L6-v2

sft: {enabled: false}
rm: {enabled: false}
select: {enabled: false}
audit: {enabled: false}

grpo:
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 8
    per_device_train_batch_size: 8
    num_generations: 4
    max_completion_length: 64
    temperature: 0.7
    learning_rate: 1e-4
    lr_scheduler_type: constant
    beta: 0.001

eval: {max_tokens: 64}
