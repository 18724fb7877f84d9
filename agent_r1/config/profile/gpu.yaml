profile: gpu
backend: local
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-0.5B-Instruct
    dtype: bfloat16
    enable_gradient_checkpointing: true
  actor:
    ppo_max_token_len_per_gpu: 8192
  rollout:
    cache_gb: 4
trainer:
  device: cuda
