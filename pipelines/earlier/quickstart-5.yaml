# The fifth edition of quickstart.yaml. A run that began under it goes on under it.
format: 1
data:
  source: helpdesk
  select_share: 0.15
  test_share: 0.15
teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
judge:
  model: cross-encoder/nli-deberta-v3-xsmall
  int8: true
evaluator:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
extract:
  pairs: 64
  min_support: 4
sft:
  chat_template: prompts/chat_template.jinja
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 28
    per_device_train_batch_size: 8
    learning_rate: 3e-3
rm:
  base: cross-encoder/ms-marco-MiniLM-L6-v2
  incomplete_share: 1
  mismatched_share: 0.5
  trainer:
    num_train_epochs: 2
    per_device_train_batch_size: 8
    learning_rate: 6e-5
select:
  strict: false
  max_correlation: 0.5
audit:
  probe_prompts: 0
reward:
  alpha: 8
  floor: 0.1
  credit_truncated: false
  relative_length: 0.2
  excess_length: 1.8
  free_length: 1.1
  charge_padding: true
  length_in: letters
  fluency: 0.4
  favour_unmet: true
  risk_seeking: 1
  probabilities: true
grpo:
  batch_size: 32
  distinct: true
  shortened: 2
  lora: {rank: 64, alpha: 32, last_layers: 10}
  trainer:
    max_steps: 32
    per_device_train_batch_size: 32
    num_generations: 8
    max_completion_length: 36
    learning_rate: 8e-4
    adam_beta1: 0.7
    lr_scheduler_type: constant
    beta: 0
    save_steps: 8
eval:
  prompts: 24
  max_tokens: 48
