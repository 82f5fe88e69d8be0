# The fifth edition of tutoring.yaml. A run that began under it goes on under it.
format: 1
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
  max_tokens: 96
evaluator:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
extract:
  pairs: 32
  max_pair_chars: 1500
  merge_batch: 12
  min_similarity: 0.75
  max_rules: 100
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
  free_length: 1.25
  favour_unmet: true
  probabilities: true
grpo:
  max_prompt_tokens: 256
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 20
    per_device_train_batch_size: 8
    num_generations: 4
    max_completion_length: 64
    temperature: 0.7
    learning_rate: 3e-4
    lr_scheduler_type: constant
    beta: 0.001
    save_steps: 4
eval:
  max_tokens: 64
