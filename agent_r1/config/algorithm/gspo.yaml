algorithm:
  name: gspo
  adv_estimator: grpo
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: gspo
    use_kl_loss: true
  rollout:
    n: 8
