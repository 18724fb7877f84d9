algorithm:
  name: capo
  adv_estimator: gae
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: capo
    use_kl_loss: true
  rollout:
    n: 1
