profile: cpu
backend: local
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
trainer:
  device: cpu
