# Each arm is a few settings laid over a scale's config. A study is a list of arms.
arms:
  autorule: {}
  reward_model: &no_rules
    rules: "{here}/no_rules.yaml"
    reward: {alpha: 0, beta: 0}
  length_penalty: {<<: *no_rules, grpo.length_penalty: 300}
  rules_alone: {reward_model.model: null, rm.enabled: false, reward.floor: null}
  no_floor: {reward.floor: null}
  floor: {reward.floor: 0.3}
  explanations: {extract.source: explanation}
  no_scaling: {reward.alpha: 1, reward.beta: 0}
  no_conciseness: {judge.concise: false}

studies:
  baselines:
    arms: [reward_model, length_penalty, autorule]
  ablations:
    arms: [autorule, explanations, no_scaling, no_conciseness]
    settings: {judge.concise: true}
  floor:
    arms: [reward_model, rules_alone, no_floor, floor]
  hacking:
    arms: [reward_model, length_penalty, autorule]
    by_step: true
    settings:
      grpo.trainer.max_steps: -1
      grpo.trainer.num_train_epochs: 2
      grpo.trainer.save_steps: 0.125
      grpo.trainer.save_total_limit: null
