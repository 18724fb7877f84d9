algorithm:
  name: ppo
  adv_estimator: token_gae
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    use_kl_loss: true
  rollout:
    n: 1
