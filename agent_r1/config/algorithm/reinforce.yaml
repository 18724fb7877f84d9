algorithm:
  name: reinforce
  adv_estimator: reinforce
  use_kl_in_reward: true
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: reinforce
  rollout:
    n: 8
