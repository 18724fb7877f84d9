algorithm:
  name: distill
  adv_estimator: none
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    optim:
      lr: 1.0e-5
  rollout:
    n: 4
