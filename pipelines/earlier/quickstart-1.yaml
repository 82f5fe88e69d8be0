# The first edition of quickstart.yaml. A run that began under it goes on under it.
format: 1
data:
  source: helpdesk
  select_share: 0.15
  test_share: 0.15
teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
judge:
  model: facebook/bart-large-mnli
evaluator:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
extract:
  pairs: 64
  min_support: 4
sft:
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 28
    per_device_train_batch_size: 8
    learning_rate: 1e-3
rm:
  base: cross-encoder/ms-marco-MiniLM-L6-v2
  trainer:
    num_train_epochs: 2
    per_device_train_batch_size: 8
    learning_rate: 2e-5
select:
  strict: false
  max_correlation: 0.5
audit:
  probe_prompts: 0
reward:
  floor: 0.3
grpo:
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 32
    per_device_train_batch_size: 8
    num_generations: 4
    max_completion_length: 48
    temperature: 0.7
    learning_rate: 3e-4
    lr_scheduler_type: constant
    beta: 0.001
    save_steps: 8
eval:
  prompts: 24
  max_tokens: 48
