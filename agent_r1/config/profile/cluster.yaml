profile: cluster
backend: verl
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Instruct-2507
    dtype: bfloat16
    enable_gradient_checkpointing: true
  actor:
    ppo_max_token_len_per_gpu: 8192
  rollout:
    agent:
      max_concurrency: 2048
trainer:
  device: cuda
  n_gpus_per_node: 4
