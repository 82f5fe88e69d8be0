# The models and settings of AutoRule (Wang and Xiong, arXiv 2506.15651), for a node of eight GPUs:
# four train and four serve the judge. docs/training.md has the commands. It has not been run.
format: 1

data:
  source: ultrafeedback
  filter_tokenizer: meta-llama/Meta-Llama-3-8B

teacher:
  model: deepseek-ai/DeepSeek-R1  # Too large to load here: pass --teacher-url.
  temperature: 0.6
judge:
  model: meta-llama/Meta-Llama-3-8B-Instruct
  url: http://127.0.0.1:8011/v1
  concise: true
  concurrency: 64
policy:
  model: meta-llama/Meta-Llama-3-8B

extract:
  pairs: 256
  source: chain
  max_rules: 50

sft:
  trainer:
    num_train_epochs: 2
    per_device_train_batch_size: 8
    gradient_accumulation_steps: 8  # 256 across four GPUs
    learning_rate: 5e-6
    warmup_steps: 0.05

rm:  # With no base, it starts from the SFT model.
  trainer:
    num_train_epochs: 1
    per_device_train_batch_size: 8
    gradient_accumulation_steps: 8  # 256 across four GPUs
    learning_rate: 5e-6
    warmup_steps: 0.1

reward:
  alpha: 10
  beta: -7.5
  floor: null

grpo:
  max_prompt_tokens: 1024
  trainer:
    num_train_epochs: 1
    generation_batch_size: 2048  # 1,024 prompts x 2 samples
    num_generations: 2
    per_device_train_batch_size: 8
    gradient_accumulation_steps: 4  # 128 across four GPUs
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
