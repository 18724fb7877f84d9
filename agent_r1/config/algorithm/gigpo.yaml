algorithm:
  name: gigpo
  adv_estimator: gigpo
  gamma: 0.95
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    use_kl_loss: true
  rollout:
    n: 8
