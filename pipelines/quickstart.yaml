# The whole method on a laptop's CPU, with small pretrained models and bundled pairs.
format: 1

intro: |
  The quickstart finds the preferences hidden in 320 model-written help-desk pairs, and trains a
  small policy to follow them. On two cores it takes about 15 minutes and 11 GB of memory, and
  less of both with native bf16.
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
  pairs: 64
  min_support: 4

sft:
  chat_template: prompts/chat_template.jinja  # The model's own doubles each prompt's length.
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

# Some fifty pairs prove little, so only rules that are clearly useless are dropped.
select:
  strict: false
  max_correlation: 0.5  # A small teacher says one thing in two ways, which would count it twice.
audit:
  probe_prompts: 0

reward:
  # Without the floor, the policy learns that being polite can replace an answer.
  floor: 0.3
  # Without these two, it piles on phrases until it is cut.
  credit_truncated: false
  relative_length: 1
  favour_unmet: true  # Or one courtesy crowds out the other.
  probabilities: true  # Thresholds fitted on so few pairs are noisy.

grpo:
  batch_size: 32
  lora: {rank: 8, alpha: 16, last_layers: 10}
  trainer:
    max_steps: 33  # Soon after this, it may shorten replies by dropping the answer.
    per_device_train_batch_size: 16
    num_generations: 8
    max_completion_length: 36
    # Hot enough to try new mixes of sentences, with the unlikely words cut off.
    temperature: 1.3
    min_p: 0.08
    learning_rate: 8e-4
    lr_scheduler_type: constant
    beta: 0  # No reference model to run.
    save_steps: 8

eval:
  prompts: 24
  max_tokens: 48
