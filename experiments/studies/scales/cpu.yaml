# The quickstart's task, with a judge an eighth of the size so that a study takes under an hour.
config: quickstart.yaml
seeds: 3
helpdesk_checks: true
settings:
  judge.model: cross-encoder/nli-MiniLM2-L6-H768
  eval.prompts: 200
