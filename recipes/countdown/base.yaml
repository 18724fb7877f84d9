recipe:
  mode: single
  prompt_style: reasoning
  numbers: 3
  data_seed: 0

choices:
  recipe.mode: [single, stepwise, solver_judge]
  recipe.prompt_style: [compact, short, reasoning]
  recipe.numbers: [3, 4, 5, 6]

imports: [recipes.countdown.countdown_agent_flow, recipes.countdown.solver_judge]
custom_reward_function:
  path: recipes.countdown.reward_fn
data:
  raw_columns: [target, nums]
  prepare_row: recipes.countdown.data_preprocess.rows:prepare_row
  default_rows: recipes.countdown.data_preprocess.rows:generated_rows
  demonstrator: recipes.countdown.player:demonstrator
  train_batch_size: 32
  max_prompt_length: 512
  max_response_length: 512
actor_rollout_ref:
  rollout:
    agent:
      default_agent_flow: countdown
      episode_timeout: 3600

variants:
  - when: {profile: cpu}
    recipe.prompt_style: short
    data.train_batch_size: 12
    actor_rollout_ref:
      model.train_only: [self_attn]
      rollout.n: 16
      actor:
        optim: {lr: 8.0e-5, betas: [0.8, 0.99], lr_warmup_steps: 4, lr_scheduler_type: cosine, min_lr_ratio: 0.3}
        ppo_max_token_len_per_gpu: 640
        # Exploration. These keep the policy from settling on one pattern; the README says how.
        kl_loss_coef: 0.2
        entropy_coeff: 1.0
        entropy_target: 0.11
    algorithm.kl_ctrl.kl_coef: 0.03
    critic.optim: {lr: 1.0e-4, betas: [0.8, 0.99]}
    trainer: {total_training_steps: 160, test_freq: 80, save_freq: 40}
    variants:
      - when: {recipe.mode: stepwise}
        data.train_batch_size: 8
        actor_rollout_ref.rollout.n: 8

      - when: {recipe.mode: solver_judge}
        recipe.prompt_style: compact
        data.train_batch_size: 8
        actor_rollout_ref.rollout.n: 8
        trainer: {total_training_steps: 80, test_freq: 80, save_freq: 40}

      # Their advantages are not divided by the group's spread, so the usual bonus would outweigh them.
      - when: {algorithm.name: [rloo, dr_grpo]}
        actor_rollout_ref.actor.entropy_coeff: 0.35

      # In the reward, the KL term cannot bring back an operator that is no longer sampled.
      - when: {algorithm.name: rloo}
        unless_given: [algorithm.use_kl_in_reward, algorithm.kl_ctrl.kl_coef]
        algorithm.use_kl_in_reward: false
        actor_rollout_ref.actor: {use_kl_loss: true, kl_loss_coef: 0.07}

      - when: {algorithm.name: sft}
        data.train_batch_size: 32
        actor_rollout_ref.actor: {entropy_coeff: 0, entropy_target: null}

  - when: {profile: cluster}
    actor_rollout_ref: {model.path: Qwen/Qwen2.5-7B-Instruct, rollout.n: 4}
    trainer.n_gpus_per_node: 8
    variants:
      - when: {recipe.mode: solver_judge}
        actor_rollout_ref.model: {path: Qwen/Qwen3-4B-Instruct-2507, lora_rank: 32}
        data: {max_prompt_length: 1024, max_response_length: 1024}

  # On every profile.
  - when: {recipe.mode: stepwise}
    actor_rollout_ref.rollout.agent:
      default_agent_flow: countdown_stepwise
      flow_args: {prompt_style: "${recipe.prompt_style}"}

  - when: {recipe.mode: solver_judge}
    actor_rollout_ref.rollout:
      agent:
        default_agent_flow: solver_judge
        evaluator: solver_judge_countdown
      # Greedy solvers would all say the same, and leave the judge no choice.
      val_kwargs.temperature: 1.0
    variants:
      - when: {recipe.prompt_style: compact}
        actor_rollout_ref.rollout.agent.flow_args: {calculator: true, judges: 4}

  - when: {recipe.prompt_style: short}
    data.max_response_length: 16

  - when: {recipe.prompt_style: compact}
    data.max_response_length: 20

  - when: {algorithm.name: sft}
    actor_rollout_ref.rollout.n: 1
