# The models and settings of AutoRule (Wang and Xiong, arXiv 2506.15651), for a node of eight GPUs.
# docs/scaling.md has the commands. It has not been run.
format: 2

data:
  source: ultrafeedback
  filter_tokenizer: meta-llama/Meta-Llama-3-8B

teacher:
  model: deepseek-ai/DeepSeek-R1  # Too large to load here: pass --teacher-url.
  temperature: 0.6
  prompts: paper
judge:
  model: meta-llama/Meta-Llama-3-8B-Instruct
  url: http://127.0.0.1:8011/v1
  concise: true
  concurrency: 64
policy:
  model: meta-llama/Meta-Llama-3-8B
reward_model:
  offload: true  # Beside the policy and its reference, it would fill an 80 GB GPU.

extract:
  pairs: 256
  source: chain
  max_rules: 50

sft:
  batch_size: 256
  trainer:
    num_train_epochs: 2
    per_device_train_batch_size: 8
    learning_rate: 5e-6
    warmup_steps: 0.05

rm:  # With no base, it starts from the SFT model.
  batch_size: 256
  trainer:
    num_train_epochs: 1
    per_device_train_batch_size: 8
    learning_rate: 5e-6
    warmup_steps: 0.1

select:
  enabled: false  # The paper trains on every merged rule.

reward:
  alpha: 10
  beta: -7.5
  floor: null

grpo:
  batch_size: 128
  monitor: {every: 16}  # Once a rollout.
  max_prompt_tokens: 1024
  trainer:
    num_train_epochs: 1
    generation_batch_size: 2048  # 1,024 prompts x 2 samples
    num_generations: 2
    per_device_train_batch_size: 8
    max_completion_length: 1024
    temperature: 1.0
    learning_rate: 5e-7
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 0.03
    epsilon: 0.2
    beta: 0.001  # The KL coefficient, unrelated to reward.beta.
    # TRL's defaults for these two come from later work.
    loss_type: grpo
    use_bias_correction_kl: false

eval:
  prompts: 500
  temperature: 1.0
  max_tokens: 1024
