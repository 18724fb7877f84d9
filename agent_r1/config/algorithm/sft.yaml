algorithm:
  name: sft
  adv_estimator: imitation
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: cross_entropy
    optim:
      lr: 2.0e-5
  rollout:
    n: 1
