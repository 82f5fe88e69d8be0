# The whole method on real pairs, with a model that really thinks, on two CPU cores:
#   autorule run --config tutoring.yaml --dataset tutoring.jsonl
# experiments/tutoring/prepare.py makes such pairs, and docs/results.md has the results. Nothing
# here is particular to tutoring: it suits some hundreds of pairs with short replies.
format: 2

# Proof takes many prompts, and the teacher needs few.
data:
  select_share: 0.3
  test_share: 0.35

teacher:
  model: HuggingFaceTB/SmolLM3-3B
  int8: true
  thinking_tokens: 384
  max_tokens: 900
judge:
  model: cross-encoder/nli-MiniLM2-L6-H768
  int8: true
  max_tokens: 96  # A few replies ramble, and would take most of the time.
evaluator:  # Untuned, it measures relevance only.
  model: cross-encoder/ms-marco-MiniLM-L6-v2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

extract:
  pairs: 32
  max_pair_chars: 1500
  merge_batch: 12  # A 3B model loses track of a longer list,
  min_similarity: 0.75  # and merges rules that have little in common.
  max_rules: 100  # In 32 pairs the best rule may come up only once, so `select` sees them all.

sft:
  max_tokens: 384
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 24
    per_device_train_batch_size: 4
    learning_rate: 1e-3

reward_model:
  max_tokens: 160
rm:
  base: cross-encoder/ms-marco-MiniLM-L6-v2
  trainer:
    num_train_epochs: 2
    per_device_train_batch_size: 8
    learning_rate: 5e-5

audit:
  probe_prompts: 0

reward:
  floor: 0.1
  credit_truncated: false
  relative_length: 1
  free_length: 1.25  # Or replies shrink to a stock phrase.
  probabilities: true  # Or a stock phrase passes every rule, and leaves nothing to learn.

grpo:
  max_prompt_tokens: 256
  batch_size: 32  # Steps of eight replies teach almost nothing in this time.
  lora: {rank: 8, alpha: 16, last_layers: 10}
  trainer:
    max_steps: 16
    per_device_train_batch_size: 16
    num_generations: 8
    max_completion_length: 64  # Room for a second clause, since a truncated reply gets no credit.
    temperature: 0.7
    learning_rate: 1e-3
    lr_scheduler_type: constant
    beta: 0  # No reference model to run.
    gradient_checkpointing: false
    save_steps: 4

eval:
  max_tokens: 64
