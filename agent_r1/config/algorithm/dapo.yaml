algorithm:
  name: dapo
  adv_estimator: grpo
  overlong_buffer: 0.2
  filter_groups: {enable: true, metric: acc}
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    loss_agg_mode: token-mean
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: 10.0
    ppo_mini_batches: 4
  rollout:
    n: 8
