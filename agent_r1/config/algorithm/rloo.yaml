algorithm:
  name: rloo
  adv_estimator: rloo
  use_kl_in_reward: true
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
  rollout:
    n: 8
