algorithm:
  name: steppo
  adv_estimator: gae
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: gspo
    use_kl_loss: true
  rollout:
    n: 1
