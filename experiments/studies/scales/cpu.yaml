# The quickstart's task, measured on the topics that its settings were chosen on.
config: quickstart.yaml
seeds: 3
helpdesk_checks: true
settings:
  eval.prompts: 100
