algorithm:
  name: dr_grpo
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vanilla
    loss_agg_mode: seq-mean-token-sum-norm
  rollout:
    n: 8
