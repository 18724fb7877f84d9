algorithm:
  name: graphgpo
  adv_estimator: graphgpo
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    use_kl_loss: true
  rollout:
    n: 8
