# A whole copy of the model on each GPU, which suits LoRA. It has not been run on GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
