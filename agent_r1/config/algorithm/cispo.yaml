algorithm:
  name: cispo
  adv_estimator: grpo
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: cispo
    loss_agg_mode: token-mean
    ppo_mini_batches: 4
  rollout:
    n: 8
