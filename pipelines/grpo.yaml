# The default for `autorule train`. Models and sizes follow the hardware: on_gpu applies with
# CUDA, and on_cpu everywhere else. With no `rules`, the highest version under ./rules/DATASET is
# used.
format: 2

data:
  source: ultrafeedback

reward:
  relative_length: 1  # Or replies grow until they are cut.
  free_length: 1.25  # In a long run, replies would shrink until they stopped answering.
rm:
  forged_share: 0.25  # Pairs seldom show that a polite reply with no answer is worse.

# Enough to see each stage work on real data. It is far too little to make a useful model.
on_cpu:
  data: {max_select: 100, max_test: 100}
  policy:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  evaluator:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
  reward_model:
    max_tokens: 256
  sft:
    max_tokens: 256
    lora: {rank: 8, alpha: 16}
    trainer: {max_steps: 20, per_device_train_batch_size: 2, learning_rate: 3e-4}
  rm:
    base: cross-encoder/ms-marco-MiniLM-L6-v2
    trainer: {max_steps: 50, per_device_train_batch_size: 4, learning_rate: 2e-5}
  grpo:
    max_prompt_tokens: 96
    lora: {rank: 8, alpha: 16}
    trainer:
      max_steps: 10
      per_device_train_batch_size: 8
      num_generations: 4
      max_completion_length: 64
      temperature: 0.7
      learning_rate: 1e-4
      lr_scheduler_type: constant
      beta: 0.001
      save_steps: 5
  select: {strict: false}
  audit: {probe_prompts: 0}
  eval: {prompts: 8, max_tokens: 64}

# Apache-licensed models with no gate, sized for one 80 GB GPU with the judge in the same process.
on_gpu:
  reward: {credit_truncated: false}  # On a CPU, nearly every reply reaches the short limit.
  policy:
    model: Qwen/Qwen3-4B-Instruct-2507
  evaluator:
    model: Qwen/Qwen3-8B
  sft:
    batch_size: 64
    lora: {rank: 16, alpha: 32}
    trainer:
      num_train_epochs: 1
      per_device_train_batch_size: 8
      learning_rate: 1e-4
      warmup_steps: 0.05
  rm:
    base: Skywork/Skywork-Reward-V2-Qwen3-1.7B
    batch_size: 64
    lora: {rank: 16, alpha: 32}
    trainer:
      num_train_epochs: 1
      per_device_train_batch_size: 8
      learning_rate: 5e-5
      warmup_steps: 0.1
  grpo:
    batch_size: 64
    lora: {rank: 16, alpha: 32}
    trainer:
      max_steps: 500
      per_device_train_batch_size: 8
      num_generations: 8
      max_completion_length: 1024
      learning_rate: 1e-5
      lr_scheduler_type: constant_with_warmup
      warmup_steps: 0.03
      beta: 0.001
      save_steps: 25
    monitor: {every: 25}
  eval: {prompts: 200, max_tokens: 1024}
