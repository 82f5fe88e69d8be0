# DeepSpeed ZeRO-3, which needs the `deepspeed` extra. It has not been run on GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  deepspeed_multinode_launcher: standard
  offload_optimizer_device: none
  offload_param_device: none
