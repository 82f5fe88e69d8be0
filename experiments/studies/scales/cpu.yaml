# The quickstart's task, with a smaller judge and fewer steps, so that a study takes about an hour.
config: quickstart.yaml
seeds: 3
helpdesk_checks: true
settings:
  judge.model: cross-encoder/nli-MiniLM2-L6-H768
  grpo.trainer.max_steps: 24
  grpo.trainer.beta: 0  # No reference model to run.
  eval.prompts: 100
