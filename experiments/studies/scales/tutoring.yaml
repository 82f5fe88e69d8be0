# Real dialogues, as experiments/tutoring/prepare_study.py deals them out. See docs/experiments.md.
config: tutoring.yaml
seeds: 3
samples: 4
helpdesk_checks: false
settings:
  data.source: tutoring/study/pairs
  data.select_share: 0.15  # Only to standardise the reward model.
  rules: "{here}/../tutoring/results/selected.yaml"
  select.enabled: false
  sft.chat_template: prompts/chat_template.jinja
  sft.trainer.per_device_train_batch_size: 8
  rm.mismatched_share: 1  # Or a reply that would fit any prompt costs nothing.
  reward.alpha: 3  # Near what `select` suggests for these rules.
  grpo.trainer.max_steps: 24
# The evaluation's own rules and judge, which training never uses.
measure:
  rules: tutoring/rated.yaml
  judge: {model: tutoring/study/judge, int8: false, max_tokens: 4096}
  reward.probabilities: true
  eval.batch_size: 64
