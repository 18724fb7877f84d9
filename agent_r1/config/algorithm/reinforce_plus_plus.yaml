algorithm:
  name: reinforce_plus_plus
  adv_estimator: reinforce_plus_plus
  use_kl_in_reward: true
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
  rollout:
    n: 8
