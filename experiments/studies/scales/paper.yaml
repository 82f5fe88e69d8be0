# Pass --set teacher.url=..., an evaluator and a --launcher. It has not been run.
config: paper.yaml
seeds: 1
helpdesk_checks: false
settings: {}
