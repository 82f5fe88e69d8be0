# The whole method on a laptop's CPU, with small pretrained models and bundled pairs.
format: 2

intro: |
  The quickstart finds the preferences hidden in 320 model-written help-desk pairs, and trains a
  small policy to follow them. On two cores it takes about 9 minutes and 6 GB of memory with
  native bf16, and longer and 11 GB without.
  The first run downloads 4.1 GB: the teacher SmolLM2-1.7B-Instruct (3.4 GB), the judge
  nli-deberta-v3-xsmall (0.3 GB), the policy SmolLM2-135M-Instruct (0.3 GB) and the reward model's
  base ms-marco-MiniLM-L6-v2 (0.1 GB). Stop it at any time; the same command continues.

data:
  source: helpdesk
  select_share: 0.15
  test_share: 0.15

teacher:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
judge:
  model: cross-encoder/nli-deberta-v3-xsmall
  int8: true
evaluator:  # Untuned, it measures relevance only. Chat models this small are near chance.
  model: cross-encoder/ms-marco-MiniLM-L6-v2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

extract:
  pairs: 128
  min_support: 6

sft:
  chat_template: prompts/chat_template.jinja  # The model's own doubles each prompt's length.
  lora: {rank: 8, alpha: 16}
  trainer:
    max_steps: 28
    per_device_train_batch_size: 8
    learning_rate: 3e-3

rm:
  base: cross-encoder/ms-marco-MiniLM-L6-v2
  incomplete_share: 1  # Or the policy saves words by dropping half of its answer,
  mismatched_share: 0.5  # or by giving one answer to every question,
  forged_share: 1  # or by repeating the question between courtesies.
  trainer:
    num_train_epochs: 2
    per_device_train_batch_size: 8
    learning_rate: 6e-5

# Some fifty pairs prove little, so only rules that are clearly useless are dropped.
select:
  strict: false
  max_correlation: 0.5  # A small teacher says one thing in two ways, which would count it twice.

reward:
  floor: 0.1  # Or being polite can replace an answer.
  credit_truncated: false
  credit_repeats: false
  relative_length: 1  # Or it fills the room with a second apology in other words.
  free_length: 1.25
  probabilities: true  # Thresholds fitted on so few pairs are noisy.

grpo:
  batch_size: 32
  lora: {rank: 64, alpha: 32, last_layers: 10}
  trainer:
    max_steps: 32
    per_device_train_batch_size: 32
    num_generations: 8
    max_completion_length: 48
    learning_rate: 8e-4
    adam_beta1: 0.7  # In so few steps, more momentum overshoots.
    lr_scheduler_type: constant
    beta: 0.1  # Without a KL term, its grammar can break.
    save_steps: 8

eval:
  prompts: 24
  max_tokens: 48
